"""Cuts tensors of any strides into views, where `reshape` would copy them whole."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch


class Box(NamedTuple):
    """`size` consecutive positions of a shape, from flat position `start`, that `slices` selects."""

    start: int
    size: int
    slices: tuple[slice, ...]


def boxes(shape: Sequence[int], limit: int, start: int = 0, stop: int | None = None) -> Iterator[Box]:
    """Cover the flat positions from `start` to `stop` of `shape`, in order, at most `limit` to a box."""
    stop = math.prod(shape) if stop is None else stop
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while start < stop:
        room, size, slices = min(limit, stop - start), 1, []
        for extent, step in zip(shape, steps, strict=True):
            at = start // step % extent
            whole_steps = start % step == 0 and step <= room
            count = min(room // step, extent - at) if whole_steps else 1
            slices.append(slice(at, at + count))
            if whole_steps:
                size = count * step
                break
        yield Box(start, size, tuple(slices))
        start += size


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions, outermost first: the permutation that makes a dense tensor contiguous."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
