"""gpusluice where torch takes a plug-in. Importing this imports torch."""

from gpusluice.torch._distributed import StorageReader, StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
