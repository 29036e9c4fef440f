"""Radix selection: the elements of given ranks, one 8-bit digit and one pass over the data at a time.

Everything stays on the device, so the host never waits. Time and memory do not depend on the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..boxes import boxes
from ..device import upload
from ..sharded import WHOLE, Split
from .keys import DIGIT_BITS, DIGITS, Order, bits_of
from .passes import falls_back, passes_for
from .torch_passes import CACHED_ELEMENTS, SHARED_SLOTS

RANK_BYTES = 2 * 8 * DIGITS + 128
"""The tables for one rank of one row."""

LEAST_BYTES = 2 * RANK_BYTES
_TABLE_SHARE = 0.9  # of the budget, at most; the rest is for pieces of the data
_ABSENT = torch.iinfo(torch.int64).max


def most_rows(ranks: int, budget: int) -> int:
    """How many rows `select` should be given at once."""
    return max(budget // (2 * ranks * RANK_BYTES), 1)


@dataclass(frozen=True)
class Rows:
    """Rows to select from: the first `batch_dims` dimensions of `data` count them, the others are a row.

    `split` says where the rest of each row is, if other processes hold some of it.
    """

    data: torch.Tensor
    batch_dims: int
    order: Order
    split: Split = WHOLE

    @property
    def height(self) -> int:
        return math.prod(self.data.shape[: self.batch_dims])

    @property
    def length(self) -> int:
        return math.prod(self.data.shape[self.batch_dims :])

    def pieces(self, budget: int, element_bytes: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield 2-D pieces, each with the position of its first column. Views where strides allow.

        `element_bytes` is what a pass will take for each element of a piece.
        """
        bits, batch_dims = bits_of(self.data), self.batch_dims
        try:
            bits, batch_dims = bits.view(self.height, self.length), 1
        except RuntimeError:
            element_bytes += 2 * bits.itemsize  # this piece's copy, and the last one's
        limit = budget // element_bytes if element_bytes else bits.numel()
        if bits.is_cpu:
            limit = min(limit, CACHED_ELEMENTS)
        for box in boxes(bits.shape[batch_dims:], max(limit // self.height, 1)):
            yield box.start, bits[(slice(None),) * batch_dims + box.slices].reshape(self.height, box.size)


def select(
    rows: Rows, ranks: Sequence[int], budget: int, nan_wins: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values of the ascending, zero-based `ranks` in each row, and where each first occurs.

    Both are `[row, rank]`. With `nan_wins`, a row that holds a NaN answers every rank with it.
    Temporaries stay within `budget`, given at least `LEAST_BYTES` and at most `most_rows` rows.
    """
    at_once = max(int(budget * _TABLE_SHARE) // (rows.height * RANK_BYTES), 1)
    spare = budget - rows.height * min(at_once, len(ranks)) * RANK_BYTES
    groups = [ranks[start : start + at_once] for start in range(0, len(ranks), at_once)]
    positions = torch.cat([_locate(rows, group, spare, nan_wins) for group in groups], dim=1)
    rows.split.minimum(positions)
    return _fetch(rows, positions), positions


def _locate(rows: Rows, ranks: Sequence[int], budget: int, nan_wins: bool) -> torch.Tensor:
    order = rows.order
    remaining = upload(list(ranks), rows.data.device).repeat(rows.height, 1)
    prefixes = fullest = None
    for shift in range(order.width - DIGIT_BITS, -1, -DIGIT_BITS):
        with_nans = nan_wins and order.infinity != 0 and prefixes is None
        counts, nans, first = _count(rows, shift, prefixes, fullest, with_nans, budget)
        rows.split.sum(counts)
        if nans is not None:
            rows.split.sum(nans)
            remaining = remaining.where(nans == 0, counts.sum(1, keepdim=True) - 1)
        bins, remaining = _descend(counts, prefixes, remaining)
        prefixes = bins - DIGITS // 2 if prefixes is None else prefixes * DIGITS + bins % DIGITS
        if shift and len(ranks) > SHARED_SLOTS:
            fullest = _fullest(counts, bins)
        del counts
    assert first is not None
    return first.gather(1, bins)


@falls_back
def _count(
    rows: Rows,
    shift: int,
    prefixes: torch.Tensor | None,
    fullest: torch.Tensor | None,
    with_nans: bool,
    budget: int,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """One pass over this process's part of the rows. Return the tables of `torch_passes.count_digits`."""
    slots = 1 if prefixes is None else prefixes.shape[1]
    counts = rows.data.new_zeros(rows.height, DIGITS * slots, dtype=torch.int64)
    nans = counts.new_zeros(rows.height, 1) if with_nans else None
    first = torch.full_like(counts, _ABSENT) if shift == 0 else None
    passes = passes_for(counts.device)
    for start, piece in rows.pieces(budget, passes.digit_bytes(rows.order)):
        offset = rows.split.offset + start
        passes.count_digits(piece, rows.order, shift, prefixes, counts, nans, first, offset, fullest)
    return counts, nans, first


def _descend(
    counts: torch.Tensor, prefixes: torch.Tensor | None, remaining: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bin that holds each rank, and the rank within that bin. Turns `counts` into running sums."""
    ends = counts.cumsum_(1)
    if prefixes is not None and prefixes.shape[1] > 1:
        remaining = remaining + _start_of(ends, torch.searchsorted(prefixes, prefixes) * DIGITS)
    bins = torch.searchsorted(ends, remaining, right=True)
    return bins, remaining - _start_of(ends, bins)


def _start_of(ends: torch.Tensor, bins: torch.Tensor) -> torch.Tensor:
    return ends.gather(1, (bins - 1).clamp_(min=0)) * (bins > 0)


def _fullest(ends: torch.Tensor, bins: torch.Tensor) -> torch.Tensor:
    """The `SHARED_SLOTS` slots of the next pass that will hold the most elements."""
    sizes = ends.gather(1, bins) - _start_of(ends, bins)
    sizes[:, 1:].masked_fill_(bins[:, 1:] == bins[:, :-1], 0)  # of equal prefixes, the first slot counts
    return sizes.topk(SHARED_SLOTS, sorted=False).indices


def _fetch(rows: Rows, positions: torch.Tensor) -> torch.Tensor:
    """Read the values themselves, since a key has lost the sign of a zero and the payload of a NaN."""
    bits = bits_of(rows.data)
    if rows.split is WHOLE:
        return _take(bits, rows, positions).view(rows.order.dtype)
    found = torch.zeros_like(positions)
    if rows.length:
        local, owned = rows.split.localise(positions, rows.length)
        found += _take(bits, rows, local) * owned
    rows.split.sum(found)
    return found.to(bits.dtype).view(rows.order.dtype)


def _take(bits: torch.Tensor, rows: Rows, positions: torch.Tensor) -> torch.Tensor:
    return bits.take(positions + torch.arange(rows.height, device=bits.device)[:, None] * rows.length)
