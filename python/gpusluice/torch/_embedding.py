"""An embedding whose weights stay in their file."""

from contextlib import ExitStack
from typing import Any, Literal, Self

import torch

from gpusluice._table import Table
from gpusluice.torch import _lookup
from gpusluice.torch._adagrad import AdagradState


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """Stands in for `torch.nn.Embedding.from_pretrained(weights)`, without the weights in memory.

    `table` is a Table of two dimensions, or what `Table` takes, which is opened with `options`. The rows arrive on the
    device of the ids, in the table's dtype until the module is cast to another. It has no parameters, and adds nothing
    to a state dict. As in torch, the row of `padding_idx` is given as it is stored, and is not trained.

    With `freeze=False` it is also its own optimizer: call `step` after `backward`, or give it to a GradScaler's `step`.
    `optimizer` is "sgd", or "adagrad" with one sum for each row. Sums of an earlier run are used if they match the
    weights. If they do not, that is an error, unless `resume` is true.
    """

    # A GradScaler then calls `step` even after an overflow, with `found_inf` and `grad_scale` set on this.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        table: Any,
        padding_idx: int | None = None,
        *,
        freeze: bool = True,
        optimizer: Literal["sgd", "adagrad"] = "sgd",
        lr: float = 0.01,
        eps: float = 1e-10,
        resume: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if optimizer not in ("sgd", "adagrad"):
            raise ValueError(f'the optimizer is "sgd" or "adagrad", not {optimizer!r}')
        self._owns_table = not isinstance(table, Table)
        if options and not self._owns_table:
            raise TypeError(f"the table is open already, so it cannot take {', '.join(options)}")
        options.setdefault("mode", "r" if freeze else "r+")
        self.table: Table = Table(table, **options) if self._owns_table else table
        self._is_trainable, self.eps = not freeze, eps
        self._group: dict[str, Any] = {"params": [], "lr": lr}
        self._adagrad: AdagradState | None = None
        self._summed_ids = None
        try:
            dtype = _checked_dtype(self.table, padding_idx, freeze)
            if not freeze and optimizer == "adagrad":
                self._adagrad = AdagradState(self.table, resume)
        except BaseException:
            self.close()
            raise
        self.num_embeddings: int = len(self.table)
        self.embedding_dim: int = self.table.shape[1]
        self.padding_idx = None if padding_idx is None else padding_idx % self.num_embeddings
        self._lookup = _lookup.Lookup(self.table, dtype)
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=not freeze)
        # `half()` and `to(dtype)` cast this, as they would the weights.
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, input: Any) -> Any:
        """The rows of the ids in `input`. An id out of range raises IndexError, or in a CUDA graph `table.check()`."""
        lookup, dtype = self._lookup, self._like.dtype
        if self.freeze and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            return lookup.rows(input).to(dtype)
        return _lookup.gather(input, self._anchor, lookup.number, lookup.width, dtype)

    @property
    def freeze(self) -> bool:
        """Whether its rows get no gradients. `freeze = True` is `requires_grad_(False)`."""
        return not self._anchor.requires_grad

    @freeze.setter
    def freeze(self, freeze: bool) -> None:
        self.requires_grad_(not freeze)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Pauses or resumes the training of one that was made with `freeze=False`."""
        if requires_grad:
            self._require_trainable()
        self._anchor.requires_grad_(requires_grad)
        return self

    def _require_trainable(self) -> None:
        if not self._is_trainable:
            raise RuntimeError("the embedding is frozen; make it with freeze=False")

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(self) -> None:
        """Updates the rows that have had gradients since the last step, in the table's cache, and forgets those."""
        self._require_trainable()
        try:
            if self._lookup.gradients and not getattr(self, "found_inf", False):
                self._update(getattr(self, "grad_scale", None))
        except BaseException:
            # The scaler would leave its scale here, and multiply the next one by it.
            for name in ("grad_scale", "found_inf"):
                if hasattr(self, name):
                    delattr(self, name)
            raise
        self.zero_grad()

    def _update(self, scale: Any) -> None:
        ids, gradients = self._summed_gradients()
        if scale is not None:
            gradients = gradients / scale.to(gradients.device)
        if self._adagrad is not None:
            sums = self._adagrad.sums[ids] + gradients.square().mean(1).float()
            gradients = gradients / (sums.sqrt() + self.eps).unsqueeze(1)
        old = self.table[ids]
        rows = torch.add(old, gradients, alpha=-self.lr).to(old.dtype)
        # From here on a failure must not lead to the same update twice.
        self.zero_grad()
        if self._adagrad is None:
            self.table[ids] = rows
        else:
            self._adagrad.step(ids, sums, rows, (rows != old).any(1))

    @property
    def lr(self) -> Any:
        """The learning rate. It may be set here, or in `param_groups`."""
        return self._group["lr"]

    @lr.setter
    def lr(self, rate: Any) -> None:
        self._group["lr"] = rate

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """One group. After `backward` its "params" has one tensor, whose `grad` has a row for each id."""
        self._group["params"].clear()
        if self._lookup.gradients:
            _, gradients = self._summed_gradients()
            rows = gradients.new_zeros(()).expand_as(gradients)
            rows.grad = gradients
            self._group["params"].append(rows)
        return [self._group]

    def _summed_gradients(self) -> tuple[Any, Any]:
        """Each id once, with the sum of its gradients in float32 or wider. The sums take the place of their parts."""
        device, kept = self.table.device, self._lookup.ready_gradients()
        if len(kept) == 1 and kept[0][0] is self._summed_ids:
            return kept[0]
        ids, places = torch.cat([ids.to(device, torch.int64) for ids, _ in kept]).unique(return_inverse=True)
        wide = torch.promote_types(self._lookup.dtype, torch.float32)
        sums = torch.zeros((len(ids), self.embedding_dim), dtype=wide, device=device)
        for own, (_, gradients) in zip(places.split([len(own) for own, _ in kept]), kept, strict=True):
            sums.index_add_(0, own, gradients.to(device, wide))
        if self.padding_idx is not None:
            is_trained = ids != self.padding_idx
            ids, sums = ids[is_trained], sums[is_trained]
        self._lookup.gradients.clear()
        self._lookup.keep(ids, sums)
        self._summed_ids = ids
        return ids, sums

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the gradients, as an optimizer's does. `step` does so too."""
        self._lookup.gradients.clear()
        self._group["params"].clear()

    def flush(self) -> None:
        """Makes the weights and the optimizer's state durable."""
        (self.table if self._adagrad is None else self._adagrad).flush()

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, file={self.table.name!r}"

    def close(self) -> None:
        """Flushes, and closes the table if it opened that itself."""
        with ExitStack() as steps:
            if self._owns_table:
                steps.callback(self.table.close)
            elif self._is_trainable and not self.table.closed:
                steps.callback(self.table.flush)
            if self._adagrad is not None:
                steps.callback(self._adagrad.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_dtype(table: Table, padding_idx: int | None, freeze: bool) -> Any:
    if len(table.shape) != 2:
        raise ValueError(f"{table.name}: an embedding has two dimensions, and this has the shape {table.shape}")
    if padding_idx is not None and not -len(table) <= padding_idx < len(table):
        raise ValueError(f"{table.name}: padding_idx is {padding_idx}, and there are {len(table)} rows")
    if not isinstance(dtype := getattr(torch, table.dtype.name, None), torch.dtype):
        raise ValueError(f"{table.name}: torch has no dtype {table.dtype}; for bfloat16, give that as dtype=")
    if not freeze and not (dtype.is_floating_point and dtype.itemsize > 1 and table.writable):
        raise ValueError(f'{table.name}: training needs floats of 16 bits or more, in a table of the mode "r+"')
    return dtype
