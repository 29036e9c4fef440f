"""Treats arguments as torch does: the same refusals, and the same `out=`."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad


@functools.cache
def check_dtype(operation: Callable[..., object], dtype: torch.dtype, *arguments: object) -> None:
    """Raise torch's own error if `operation` refuses `dtype`, so that the budget never decides that."""
    operation(torch.zeros(2, dtype=dtype, device="cpu"), *arguments)


def wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})"
        )
    return operator.index(dim) % ndim


def resized(shape: Sequence[int], dim: int, extent: int) -> tuple[int, ...]:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def is_differentiated(*tensors: object) -> bool:
    return any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if isinstance(tensor, torch.Tensor)
    )


def unpack_out(out: Any, count: int, *inputs: object) -> list[Any]:
    """`out=` as a list of `count` entries, which are None if it was not given."""
    if out is None:
        return [None] * count
    given = list(out) if isinstance(out, (tuple, list)) else [out]
    if len(given) != count:
        raise TypeError(f"out= must hold {count} tensor{'s' * (count > 1)}, but holds {len(given)}.")
    if is_differentiated(*inputs, *given):
        raise RuntimeError(
            "Functions with out=... arguments don't support automatic differentiation, "
            "but one of the arguments requires grad."
        )
    return given


def adopt(out: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Check a caller's output tensor, and give it `shape`."""
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out= must hold tensors, not {type(out).__name__}.")
    if (out.dtype, out.device) != (dtype, device):
        raise RuntimeError(
            f"Expected an out tensor of {dtype} on {device}, but got {out.dtype} on {out.device}."
        )
    if out.shape != tuple(shape):
        if out.numel():
            warnings.warn(f"An output of shape {list(out.shape)} was resized to {list(shape)}.", stacklevel=2)
        out.resize_(tuple(shape))
    if (
        any(stride == 0 and extent > 1 for stride, extent in zip(out.stride(), shape, strict=True))
        and out.numel()
    ):
        raise RuntimeError("An out tensor is expanded: several of its elements share one memory location.")
    return out


def adopt_beside(
    input: torch.Tensor, out: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """`adopt`, for an output that is written while `input` is still being read."""
    if isinstance(out, torch.Tensor) and out.numel() and _overlaps(out, input):
        raise ValueError(
            "out= shares memory with the input, which is read while the outputs are written. Give others."
        )
    adopt(out, shape, dtype, input.device)
    torch.autograd.graph.increment_version(out)  # autograd does not see what Triton writes
    return out


def _overlaps(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the address ranges of two tensors with elements meet."""

    def end(tensor: torch.Tensor) -> int:
        last = sum(
            (extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return tensor.data_ptr() + (last + 1) * tensor.itemsize

    return one.data_ptr() < end(other) and other.data_ptr() < end(one)
