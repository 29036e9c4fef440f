"""The passes over the data in torch's operations: for the CPU, and for what the Triton kernels do not cover.

Data arrives as `keys.bits_of` it. Tables are contiguous int64.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .keys import DIGIT_BITS, DIGITS, Order

CACHED_ELEMENTS = 1 << 16
"""On a CPU, a piece this long stays in cache from one operation to the next."""

SHARED_SLOTS = 8
"""The slots that a Triton program counts by itself. Each takes 1 KiB of shared memory and of registers."""

_SCATTER_BYTES = 80


def digit_bytes(order: Order) -> int:
    """The temporaries of `count_digits` for each element that it is given."""
    return 3 * order.dtype.itemsize + 28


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
    """Add to `counts[row, slot * DIGITS + digit]` the keys with that digit at `shift`, under that prefix.

    `prefixes[row]` is sorted, and of equal ones the first slot counts. For the top digit there are none.
    `nans[row]` gains the number of NaNs, and `first`, shaped like `counts`, falls to the position, plus
    `offset`, of the first key in each bin. With more than `SHARED_SLOTS` slots, `fullest[row]` names that
    many which hold the most keys. It changes no result.
    """
    keys = order.keys(rows)
    if nans is not None:
        nans += (keys == order.nan_key).sum(1, keepdim=True)
    bins = keys.bitwise_right_shift_(shift).to(torch.int64, copy=True)
    if prefixes is None:
        bins += DIGITS // 2
        wanted = torch.ones_like(bins, dtype=torch.bool)
    else:
        bins &= DIGITS - 1
        wanted = _match(keys.bitwise_right_shift_(DIGIT_BITS), prefixes.to(keys.dtype), bins)
    counts.scatter_add_(1, bins, wanted.long())
    if first is not None:
        positions = torch.arange(offset, offset + rows.shape[1], device=rows.device)
        first.scatter_reduce_(1, bins, positions.where(wanted, torch.iinfo(torch.int64).max), "amin")


def _match(heads: torch.Tensor, prefixes: torch.Tensor, bins: torch.Tensor) -> torch.Tensor:
    """Tell which of `heads` are among their row's prefixes, and move their bins to that prefix's slot."""
    if prefixes.shape[1] == 1:
        return heads == prefixes
    slots = torch.searchsorted(prefixes, heads).clamp_(max=prefixes.shape[1] - 1)
    bins.add_(slots, alpha=DIGITS)
    return prefixes.gather(1, slots) == heads


def _classified(
    row: torch.Tensor, order: Order, splitters: torch.Tensor, budget: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield each piece's start, and the buckets of its elements."""
    step = max(budget // _SCATTER_BYTES, 1)
    if row.is_cpu:
        step = min(step, max(CACHED_ELEMENTS, len(splitters)))
    narrow = torch.uint8 if len(splitters) < 256 else torch.int32  # a radix sort makes a pass for each byte
    for start in range(0, len(row), step):
        piece = row[start : start + step]
        yield start, torch.searchsorted(splitters, order.keys(piece), right=True, out_int32=True).to(narrow)


def count_buckets(row: torch.Tensor, order: Order, splitters: torch.Tensor, budget: int) -> torch.Tensor:
    """Count, as `[span, bucket]`, the elements of consecutive spans of the row. Here there is one span.

    An element's bucket is the number of `splitters` that are not above its key.
    """
    counts = row.new_zeros(len(splitters) + 1, dtype=torch.int64)
    for _, buckets in _classified(row, order, splitters, budget):
        counts.scatter_add_(0, buckets.long(), counts.new_ones(()).expand(len(buckets)))
    return counts[None]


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
    """Write elements and positions, in order, from `starts[span, bucket]`. Places from `kept` are dropped."""
    cursors = starts[0].clone()
    for start, buckets in _classified(row, order, splitters, budget):
        places, sources = _advance(cursors, buckets)
        if kept < len(row):
            count = int((places < kept).sum())  # they ascend
            places, sources = places[:count], sources[:count]
        sources += start
        if values is not None:
            values.scatter_(0, places, row.gather(0, sources))
        if indices is not None:
            indices.scatter_(0, places, sources)
        del places, sources


def _advance(cursors: torch.Tensor, buckets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Move `cursors` past a piece. Return the places that it takes, and which element goes to each."""
    buckets, sources = buckets.sort(stable=True)
    buckets = buckets.long()
    edges = torch.searchsorted(buckets, torch.arange(len(cursors) + 1, device=cursors.device))
    places = (cursors - edges[:-1]).gather(0, buckets)
    places += torch.arange(len(buckets), device=cursors.device)
    cursors += edges.diff()
    return places, sources
