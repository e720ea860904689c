"""Registering streams. Any stream works without that, so the arguments are only checked."""

from gpusluice.kvikio._arguments import unsigned

__all__ = ["stream_deregister", "stream_register"]


def stream_register(raw_stream: int, flags: int) -> None:
    unsigned(raw_stream)
    unsigned(flags, bits=32)


def stream_deregister(raw_stream: int) -> None:
    unsigned(raw_stream)
