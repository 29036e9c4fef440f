"""Batches that are tensors or numpy arrays, such as a `numpy.memmap`, which is only ever read in chunks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..arguments import adopt
from .routines import compact

Array = torch.Tensor | np.ndarray
HOST = torch.device("cpu")


class Item(NamedTuple):
    """What a batch holds at each position."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    by_columns: bool = False

    @classmethod
    def of(cls, array: Array, batch_dims: int) -> Item:
        shape = tuple(array.shape[batch_dims:])
        if isinstance(array, np.ndarray):
            return cls(shape, dtype_of(array))
        return cls(shape, array.dtype, len(shape) == 2 and array.stride(-2) == 1 and array.stride(-1) != 1)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, flat: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
        """A dense batch at the start of the one-dimensional buffer `flat`."""
        used = flat[: math.prod(batch) * math.prod(self.shape)]
        return (
            used.view(*batch, *self.shape[::-1]).mT if self.by_columns else used.view((*batch, *self.shape))
        )

    def buffer(self, count: int, device: torch.device, pinned: bool = False) -> torch.Tensor:
        return torch.empty(count * math.prod(self.shape), dtype=self.dtype, device=device, pin_memory=pinned)

    def empty(self, batch: Sequence[int], device: torch.device) -> torch.Tensor:
        layout = list(range(len(batch) + len(self.shape)))
        if self.by_columns:
            layout[-2:] = layout[-1], layout[-2]
        return torch.empty_permuted((*batch, *self.shape), layout, dtype=self.dtype, device=device)


def dtype_of(array: Array) -> torch.dtype:
    if isinstance(array, torch.Tensor):
        return array.dtype
    return torch.from_numpy(np.empty(0, array.dtype.newbyteorder("="))).dtype


def device_of(array: Array) -> torch.device:
    return array.device if isinstance(array, torch.Tensor) else HOST


def broadcast(array: Array, shape: Sequence[int]) -> Array:
    if tuple(array.shape) == tuple(shape):
        return array
    return array.expand(tuple(shape)) if isinstance(array, torch.Tensor) else np.broadcast_to(array, shape)


def distinct(array: Array, batch_dims: int) -> Array:
    """`routines.compact`, for either kind of array."""
    if isinstance(array, torch.Tensor):
        return compact(array, batch_dims)
    return array[tuple(slice(None if stride else 1) for stride in array.strides[:batch_dims])]


def copy(destination: Array, source: Array) -> None:
    """Copy between arrays of either kind. numpy's side may be read-only, reversed or byte-swapped."""
    if isinstance(destination, torch.Tensor) and isinstance(source, torch.Tensor):
        destination.copy_(source)
    else:
        np.copyto(_as_numpy(destination), _as_numpy(source))


def _as_numpy(array: Array) -> np.ndarray:
    return array.numpy(force=True) if isinstance(array, torch.Tensor) else array


def output(given: Any, batch: Sequence[int], item: Item, device: torch.device) -> Array:
    """A new output, or the caller's once it is checked."""
    shape = (*batch, *item.shape)
    if given is None:
        return item.empty(batch, device)
    if not isinstance(given, np.ndarray):
        return adopt(given, shape, item.dtype, device)
    if (given.shape, dtype_of(given), HOST) != (shape, item.dtype, device) or not given.flags.writeable:
        raise ValueError(
            f"The result is {item.dtype} of shape {shape} on {device}. An array in out= must match it and "
            f"be writable, but this one is {'' if given.flags.writeable else 'read-only '}{given.dtype} "
            f"of shape {given.shape}."
        )
    return given
