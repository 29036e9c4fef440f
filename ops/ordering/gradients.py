"""Derivatives of results that are elements of the input. `compute` makes the results, outside autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..boxes import memory_order
from ..sharded import WHOLE, Split

Pair = tuple[torch.Tensor, torch.Tensor]


class Picked(torch.autograd.Function):
    """Values and their indices along `dim`, or in the flattened input if `dim` is None."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, compute: Callable[[], Pair], dim: int | None, split: Split
    ) -> Pair:
        values, indices = compute()
        ctx.shape, ctx.layout, ctx.dim, ctx.split = input.shape, memory_order(input), dim, split
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)  # zeros for the indices would be twice the input
        ctx.save_for_backward(indices)
        ctx.save_for_forward(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None, _: None) -> tuple[torch.Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        (indices,) = ctx.saved_tensors
        # In the input's layout: autograd would copy any other, and older DTensors gather to do so.
        shape, layout = ((ctx.shape.numel(),), (0,)) if ctx.dim is None else (ctx.shape, ctx.layout)
        spread = torch.empty_permuted(shape, layout, dtype=grad.dtype, device=grad.device).zero_()
        if spread.numel():
            if ctx.split is not WHOLE:
                indices, owned = ctx.split.localise(indices, spread.shape[ctx.dim or 0])
                grad = grad.where(owned, 0)
            spread.scatter_add_(ctx.dim or 0, indices, grad)
        return spread.view(ctx.shape), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> tuple[torch.Tensor, None]:
        (indices,) = ctx.saved_tensors
        return tangent.take(indices) if ctx.dim is None else tangent.gather(ctx.dim, indices), None


class Sorted(torch.autograd.Function):
    """Sorted values alone. Their indices are larger than they are, so `argsort` finds them on demand."""

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        compute: Callable[[], torch.Tensor],
        argsort: Callable[[torch.Tensor], torch.Tensor],
        dim: int,
    ) -> torch.Tensor:
        ctx.argsort, ctx.dim = argsort, dim
        ctx.save_for_backward(input)
        ctx.save_for_forward(input)
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        indices = ctx.argsort(*ctx.saved_tensors)
        return grad.new_zeros(grad.shape).scatter_(ctx.dim, indices, grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return tangent.gather(ctx.dim, ctx.argsort(*ctx.saved_tensors))


class SharedAmongTies(torch.autograd.Function):
    """One value of the whole input. As for `torch.median`, all elements equal to it share its gradient."""

    @staticmethod
    def forward(
        ctx: Any, input: torch.Tensor, compute: Callable[[], torch.Tensor], split: Split
    ) -> torch.Tensor:
        value = compute()
        ctx.split = split
        ctx.save_for_backward(input, value)
        ctx.save_for_forward(input, value)
        return value

    @staticmethod
    def _ties(ctx: Any) -> Pair:
        input, value = ctx.saved_tensors
        ties = (input == value).logical_or_(input.isnan())  # any NaN makes the value NaN
        count = ties.count_nonzero()
        ctx.split.sum(count)
        return ties, count

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ties, count = SharedAmongTies._ties(ctx)
        return (grad / count).where(ties, 0), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        ties, count = SharedAmongTies._ties(ctx)
        return tangent.where(ties, 0).sum() / count
