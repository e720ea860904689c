"""Registering memory. No route here needs that, so the arguments are only checked."""

from typing import Any

from gpusluice import _native
from gpusluice.kvikio._arguments import bytes_of
from gpusluice.kvikio._calls import release

__all__ = ["bounce_buffer_free", "memory_deregister", "memory_register"]


def memory_register(buf: Any) -> None:
    if not bytes_of(buf).is_on_gpu:
        raise RuntimeError("only GPU memory is registered, and this is the host's")


def memory_deregister(buf: Any) -> None:
    memory_register(buf)


def bounce_buffer_free() -> int:
    """Unpins the pages that open files keep, and gives the bytes of pinned memory that this freed."""
    before = _native.pinned_bytes()
    release()
    return max(0, before - _native.pinned_bytes())
