"""`sort`, `argsort` and `topk`."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from binpool.alloc.torch_private import saveable

from ..arguments import (
    adopt,
    adopt_beside,
    check_dtype,
    is_differentiated,
    resized,
    unpack_out,
    wrap_dim,
)
from ..boxes import boxes
from ..budget import Budget, Size
from ..sharded import WHOLE, Layout, is_dtensor, refuse_out
from . import footprints, partition, radix
from .gradients import Picked, Sorted
from .keys import Order, is_ours


def sort(
    input: torch.Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    out: Any = None,
    indices: bool = True,
    budget: Size | None = None,
) -> Any:
    """`torch.sort`, at a peak of input + outputs + `budget` + 2 MiB, whatever the values.

    With a budget of half a float32 input that is 4.5 times the input. With `indices=False` only the values
    are made and returned, and it is 2.5 times. `budget` defaults to what is free.
    """
    if is_dtensor(input):
        local = functools.partial(sort, descending=descending, stable=stable, indices=indices, budget=budget)
        return _on_shard("sort", local, input, dim, out)
    native = functools.partial(torch.sort, dim=dim, descending=descending, stable=stable)
    job = _SortCall.sorting(input, dim, descending, native, (True, indices), budget, out)
    if indices:
        return native(input, out=out) if job is None else torch.return_types.sort(job.differentiable())
    if job is None:
        (given,) = unpack_out(out, 1, input)
        values = native(input).values
        return (
            values if given is None else adopt(given, values.shape, values.dtype, values.device).copy_(values)
        )
    find_indices = functools.partial(argsort, dim=dim, descending=descending, stable=True, budget=budget)
    return Sorted.apply(saveable(input), lambda: job.run()[0], find_indices, job.dim)


def argsort(
    input: torch.Tensor,
    dim: int = -1,
    descending: bool = False,
    stable: bool = False,
    *,
    budget: Size | None = None,
) -> torch.Tensor:
    """`torch.argsort`, at a peak of input + output + `budget` + 2 MiB, whatever the values.

    With a budget of half a float32 input that is 3.5 times the input. `budget` defaults to what is free.
    """
    if is_dtensor(input):
        local = functools.partial(argsort, descending=descending, stable=stable, budget=budget)
        return _on_shard("argsort", local, input, dim, None)
    native = functools.partial(torch.sort, dim=dim, descending=descending, stable=stable)
    job = _SortCall.sorting(input, dim, descending, native, (False, True), budget, None)
    return native(input).indices if job is None else job.run()[1]


def topk(
    input: torch.Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Any = None,
    budget: Size | None = None,
) -> Any:
    """`torch.topk`, at a peak of input + outputs + `budget` + 2 MiB, for any `k` and any values.

    `budget` defaults to what is free.
    """
    if is_dtensor(input):
        local = functools.partial(topk, k=k, largest=largest, sorted=sorted, budget=budget)
        return _on_shard("topk", local, input, dim, out)
    native = functools.partial(torch.topk, k=k, dim=dim, largest=largest, sorted=sorted)
    if not is_ours(input) or not 0 < operator.index(k) <= input.shape[wrap_dim(dim, input.ndim)]:
        return native(input, out=out)
    check_dtype(torch.topk, input.dtype, 1)
    footprint = functools.partial(footprints.topk, k=k, ordered=sorted)
    dim, order = wrap_dim(dim, input.ndim), Order(input.dtype, largest)
    job = _SortCall(input, dim, order, k, sorted, native, footprint, (True, True), budget, out)
    return native(input, out=out) if job.torch_fits() else torch.return_types.topk(job.differentiable())


def _on_shard(name: str, local: Callable[..., Any], input: Any, dim: int, out: object) -> Any:
    refuse_out(out, name)
    layout = Layout(input, name)
    if input.ndim:
        dim = wrap_dim(dim, input.ndim)
        layout.require_whole({dim}, "row")
    results = local(input.to_local(), dim=dim)

    def wrap(result: torch.Tensor) -> Any:
        return layout.wrap(result, resized(input.shape, dim, result.shape[dim]) if input.ndim else ())

    return wrap(results) if isinstance(results, torch.Tensor) else type(results)([*map(wrap, results)])


@dataclass
class _SortCall:
    """The first `kept` elements, in `order`, of each row along `dim`."""

    input: torch.Tensor
    dim: int
    order: Order
    kept: int
    ordered: bool
    native: Callable[..., Any]  # torch's operation
    footprint: Callable[[torch.Tensor, int, int], int]  # and what it takes
    wanted: tuple[bool, bool]  # the values, and the indices
    given_budget: Size | None
    out: Any

    @classmethod
    def sorting(
        cls,
        input: torch.Tensor,
        dim: int,
        descending: bool,
        native: Callable[..., Any],
        wanted: tuple[bool, bool],
        budget: Size | None,
        out: Any,
    ) -> _SortCall | None:
        """A whole sort, or None if torch should do it."""
        if not is_ours(input):
            return None
        dim, order = wrap_dim(dim, input.ndim), Order(input.dtype, descending)
        job = cls(input, dim, order, input.shape[dim], True, native, footprints.sort, wanted, budget, out)
        return None if job.torch_fits() else job

    def __post_init__(self) -> None:
        self.length = self.input.shape[self.dim]
        self.rows = self.input.numel() // self.length
        self.dtypes = (self.input.dtype if self.wanted[0] else None, torch.int64 if self.wanted[1] else None)
        self.given = unpack_out(self.out, sum(self.wanted), self.input)
        made = self.rows * self.kept * sum(dtype.itemsize for dtype in self.dtypes if dtype is not None)
        self.budget = Budget(self.given_budget, self.input.device, made if self.out is None else 0)

    def _torch_bytes(self, rows: int) -> int:
        return self.footprint(self.input.movedim(self.dim, -1), rows, self.length)

    def torch_fits(self) -> bool:
        return self.budget.fits(self._torch_bytes(self.rows) - self.budget.outputs)

    def differentiable(self) -> Any:
        return (
            Picked.apply(self.input, self.run, self.dim, WHOLE)
            if is_differentiated(self.input)
            else self.run()
        )

    def run(self) -> Any:
        by_partition = partition.least_budget(self.length, self.input.itemsize)
        if self.kept < self.length:
            by_partition = max(by_partition, radix.LEAST_BYTES)
        least = min(self._torch_bytes(1), by_partition, self._torch_bytes(self.rows) - self.budget.outputs)
        budget = self.budget.require(least, f"Ordering rows of {self.length} elements")
        outputs = self._outputs()
        input = self.input.detach().resolve_neg()
        if at_once := bisect.bisect_right(range(1, self.rows + 1), budget, key=self._torch_bytes):
            self._by_torch(input, outputs, at_once)
        else:
            self._by_partition(input, outputs, budget)
        return outputs

    def _outputs(self) -> tuple[torch.Tensor | None, ...]:
        shape, given = resized(self.input.shape, self.dim, self.kept), iter(self.given)

        def make(dtype: torch.dtype, out: torch.Tensor | None) -> torch.Tensor:
            if out is not None:
                return adopt_beside(self.input, out, shape, dtype)
            if self.footprint is footprints.sort:  # torch keeps the input's layout here, and not in topk
                return torch.empty_like(self.input, dtype=dtype)
            return self.input.new_empty(shape, dtype=dtype)

        return tuple(None if dtype is None else make(dtype, next(given)) for dtype in self.dtypes)

    def _by_torch(self, input: torch.Tensor, outputs: tuple[torch.Tensor | None, ...], at_once: int) -> None:
        rows = input.movedim(self.dim, -1)
        for box in boxes(rows.shape[:-1], at_once):
            for output, result in zip(outputs, self.native(rows[box.slices], dim=-1), strict=True):
                if output is not None:
                    output.movedim(self.dim, -1)[box.slices].copy_(result)
            del result

    def _by_partition(
        self, input: torch.Tensor, outputs: tuple[torch.Tensor | None, ...], budget: int
    ) -> None:
        for where in itertools.product(*map(range, resized(input.shape, self.dim, 1))):
            row: tuple[int | slice, ...] = (*where[: self.dim], slice(None), *where[self.dim + 1 :])
            values, indices = (None if output is None else output[row] for output in outputs)
            partition.sort_row(input[row], self.order, values, indices, budget, self.ordered)
