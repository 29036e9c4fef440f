"""The passes over the data as Triton launches. `torch_passes` describes them. None waits for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import triton

from binpool.alloc import simulation

from . import kernels
from .errors import TritonFailed
from .keys import Order

# A GPU pays for each register, and the interpreter for each operation.
GPU_TILE_BITS, _INTERPRETER_TILE_BITS = 10, 19
_SCATTER_WARPS = 8  # with the usual four, a thread's share of a tile takes over 160 registers
_PROGRAMS_PER_PROCESSOR = 8
_LONGEST_SPAN = 1 << 30  # a program counts in 32 bits
_FEWEST_BUCKET_LEVELS = 5  # a histogram has a bin for each lane of a warp, and fewer variants get compiled
_BYTES_PER_CURSOR = 32


def _levels(entries: int) -> int:
    return (entries - 1).bit_length()


def _tile_bits(length: int) -> int:
    computed = simulation.simulated() and not simulation.dry()
    interpreted = computed or not isinstance(kernels.bisect, triton.JITFunction)
    return min(max(_levels(length), 5), _INTERPRETER_TILE_BITS) if interpreted else GPU_TILE_BITS


def _span(length: int, programs: int) -> int:
    """The elements, in whole tiles, that each of at most `programs` programs takes."""
    tile = 1 << _tile_bits(length)
    return min(triton.cdiv(length, max(programs, 1) * tile) * tile, _LONGEST_SPAN)


def _programs(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count * _PROGRAMS_PER_PROCESSOR


def _key_format(order: Order) -> dict[str, int]:
    return {"WIDTH": order.width, "INFINITY": order.infinity, "FLIP": order.flip}


@contextlib.contextmanager
def _launching(device: torch.device) -> Iterator[None]:
    """A launch may build its kernel, with a C compiler, Python's headers and a cache folder to write to."""
    with torch.cuda.device(device):
        try:
            yield
        except Exception as error:
            raise TritonFailed(repr(error)) from error


def digit_bytes(order: Order) -> int:
    return 0


def count_digits(
    rows: torch.Tensor,
    order: Order,
    shift: int,
    prefixes: torch.Tensor | None,
    counts: torch.Tensor,
    nans: torch.Tensor | None,
    first: torch.Tensor | None,
    offset: int,
    fullest: torch.Tensor | None = None,
) -> None:
    height, length = rows.shape
    slots = 1 if prefixes is None else prefixes.shape[1]
    span = _span(length, _programs(rows.device) // height)
    shared = 1 << _levels(slots) if fullest is None else fullest.shape[1]
    with _launching(rows.device):
        kernels.count_digits[height, triton.cdiv(length, span)](
            rows, *rows.stride(), length, span, offset, shift, slots, prefixes, counts, nans, first, fullest,
            **_key_format(order), LEVELS=_levels(slots), SHARED=shared, TILE=1 << _tile_bits(length),
        )  # fmt: skip


def _bucket_span(row: torch.Tensor, buckets: int, budget: int) -> int:
    return _span(len(row), min(_programs(row.device), budget // (buckets * _BYTES_PER_CURSOR)))


def count_buckets(row: torch.Tensor, order: Order, splitters: torch.Tensor, budget: int) -> torch.Tensor:
    buckets = len(splitters) + 1
    span = _bucket_span(row, buckets, budget)
    counts = row.new_empty((triton.cdiv(len(row), span), buckets), dtype=torch.int64)
    with _launching(row.device):
        kernels.count_buckets[(len(counts),)](
            row, row.stride(0), len(row), span, splitters, buckets, counts, **_key_format(order),
            LEVELS=max(_levels(buckets), _FEWEST_BUCKET_LEVELS), TILE=1 << _tile_bits(len(row)),
        )  # fmt: skip
    return counts


def scatter_buckets(
    row: torch.Tensor,
    order: Order,
    splitters: torch.Tensor,
    starts: torch.Tensor,
    kept: int,
    values: torch.Tensor | None,
    indices: torch.Tensor | None,
    budget: int,
) -> None:
    programs, buckets = starts.shape
    with _launching(row.device):
        kernels.scatter_buckets[(programs,)](
            row, row.stride(0), len(row), _bucket_span(row, buckets, budget), splitters, buckets, starts,
            kept, values, 1 if values is None else values.stride(0),
            indices, 1 if indices is None else indices.stride(0), **_key_format(order),
            LEVELS=max(_levels(buckets), _FEWEST_BUCKET_LEVELS), TILE_BITS=_tile_bits(len(row)),
            num_warps=_SCATTER_WARPS,
        )  # fmt: skip
