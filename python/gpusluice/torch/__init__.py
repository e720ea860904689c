"""gpusluice where torch takes a plug-in. Importing this imports torch."""

from gpusluice.torch._distributed import StorageReader, StorageWriter
from gpusluice.torch._embedding import Embedding

__all__ = ["Embedding", "StorageReader", "StorageWriter"]
