"""Remote files, which are not supported. The names are here so that imports work."""

from enum import Enum
from typing import NoReturn

__all__ = ["RemoteEndpointType", "RemoteFile", "infer_remote_endpoint_type", "is_remote_file_available"]


class RemoteEndpointType(Enum):
    AUTO = 0
    S3 = 1
    S3_PUBLIC = 2
    S3_PRESIGNED_URL = 3
    WEBHDFS = 4
    HTTP = 5


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    # It is a RuntimeError, which is what a KvikIO without remote files raises.
    raise NotImplementedError("remote files are not supported by gpusluice.kvikio; copy the file to a local disk")


def is_remote_file_available() -> bool:
    return False


def infer_remote_endpoint_type(url: str) -> RemoteEndpointType:
    _refuse()


class RemoteFile:
    """Every way to open one raises NotImplementedError."""

    __init__ = _refuse
    open = open_http = open_webhdfs = staticmethod(_refuse)
    open_s3 = open_s3_url = open_s3_public = open_s3_presigned_url = staticmethod(_refuse)
