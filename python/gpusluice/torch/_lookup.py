"""A Table's gather as an operator of torch, so that autograd and `torch.compile` see through it."""

import secrets
import weakref
from typing import Any

import torch

from gpusluice._table import Table

_lookups: "weakref.WeakValueDictionary[int, Lookup]" = weakref.WeakValueDictionary()


class Lookup:
    """A table, and the gradients of its rows since they were last taken. Operators know it by `number`."""

    def __init__(self, table: Table, dtype: Any) -> None:
        self.table, self.dtype, self.width = table, dtype, table.shape[1]
        # The ids, their gradients, and on a GPU the event after which those are ready.
        self.gradients: list[tuple[Any, Any, Any]] = []
        # A tensor, so that one compiled graph serves every table. Random, so that a saved graph finds no other table.
        with torch.inference_mode(False):
            self.number = torch.tensor(number := secrets.randbits(63), device="cpu")
        _lookups[number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookup, (self.table, self.dtype)

    def keep(self, ids: Any, gradients: Any) -> None:
        """Both are ready after the work that is on the current stream."""
        ready = torch.cuda.current_stream(gradients.device).record_event() if gradients.is_cuda else None
        self.gradients.append((ids, gradients, ready))

    def ready_gradients(self) -> list[tuple[Any, Any]]:
        """For use on the current stream. A backward pass runs on the stream of its forward pass."""
        for ids, gradients, ready in self.gradients:
            if ready:
                (stream := torch.cuda.current_stream(gradients.device)).wait_event(ready)
                ids.record_stream(stream)
                gradients.record_stream(stream)
        return [(ids, gradients) for ids, gradients, _ in self.gradients]

    def rows(self, ids: Any) -> Any:
        if not (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
            return self.table[ids]
        self.table.gather_async(ids.contiguous(), rows := _room_for_rows(ids, self.width, self.dtype))
        return rows


def _room_for_rows(ids: Any, width: int, dtype: Any) -> Any:
    return ids.new_empty((*ids.shape, width), dtype=dtype)


@torch.library.custom_op("gpusluice::gather", mutates_args=())  # type: ignore[untyped-decorator]
def gather(
    ids: torch.Tensor, anchor: torch.Tensor, number: torch.Tensor, width: int, dtype: torch.dtype
) -> torch.Tensor:
    """`anchor` stands for the weights: where it requires a gradient, those of the rows are kept.

    The rows are cast here, so that their gradients stay in `dtype`, where the table's own could overflow.
    """
    return _lookups[int(number)].rows(ids).to(dtype)


@torch.library.custom_op("gpusluice::keep_gradient", mutates_args=())  # type: ignore[untyped-decorator]
def _keep_gradient(
    ids: torch.Tensor, gradient: torch.Tensor, unique: torch.Tensor, number: torch.Tensor
) -> torch.Tensor:
    """Gives the anchor's gradient, so that no compiler drops the call. `unique` keeps it from merging like calls."""
    if gradient.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the backward pass of a trainable Embedding cannot be captured in a CUDA graph")
    # A compiled graph reuses the memory of both.
    _lookups[int(number)].keep(ids.reshape(-1).clone(), gradient.reshape(-1, gradient.shape[-1]).clone())
    return torch.zeros((), device="cpu", dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(inputs[0], inputs[2])


def _backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
    ids, number = ctx.saved_tensors
    anchors = _keep_gradient(ids, gradient, torch.empty(1, device="cpu"), number)
    return None, anchors, None, None, None


gather.register_fake(lambda ids, anchor, number, width, dtype: _room_for_rows(ids, width, dtype))
gather.register_autograd(_backward, setup_context=_remember)
_keep_gradient.register_fake(lambda *_: torch.empty((), device="cpu", dtype=torch.float32))
