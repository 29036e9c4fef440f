"""Radix selection: the elements of given ranks, one 8-bit digit and one pass over the data at a time.

Everything stays on the device, so the host never waits. Time and memory do not depend on the values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from .boxes import boxes
from .device import passes_for, upload
from .keys import DIGIT_BITS, DIGITS, Order, bits_of
from .sharded import WHOLE, Split
from .torch_passes import CACHED_ELEMENTS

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

    def pieces(self, budget: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield 2-D pieces, each with the position of its first column. Views where strides allow."""
        bits, element_bytes = bits_of(self.data), passes_for(self.data.device).digit_bytes(self.order)
        batch_dims = self.batch_dims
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
    device, order = rows.data.device, rows.order
    remaining = upload(list(ranks), device).repeat(rows.height, 1)
    nans = remaining.new_zeros(rows.height, 1) if nan_wins and order.infinity else None
    prefixes = first = None
    for shift in range(order.width - DIGIT_BITS, -1, -DIGIT_BITS):
        counts = remaining.new_zeros(rows.height, DIGITS * (1 if prefixes is None else len(ranks)))
        if shift == 0:
            first = torch.full_like(counts, _ABSENT)
        for start, piece in rows.pieces(budget):
            offset = rows.split.offset + start
            passes_for(device).count_digits(piece, order, shift, prefixes, counts, nans, first, offset)
        rows.split.sum(counts)
        if nans is not None:
            rows.split.sum(nans)
            remaining, nans = remaining.where(nans == 0, counts.sum(1, keepdim=True) - 1), None
        bins, remaining = _descend(counts, prefixes, remaining)
        prefixes = bins - DIGITS // 2 if prefixes is None else prefixes * DIGITS + bins % DIGITS
        del counts
    assert first is not None
    return first.gather(1, bins)


def _descend(
    counts: torch.Tensor, prefixes: torch.Tensor | None, remaining: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the bin that holds each rank, and the rank within that bin. Overwrites `counts`."""
    ends = counts.cumsum_(1)

    def start_of(bins: torch.Tensor) -> torch.Tensor:
        return ends.gather(1, (bins - 1).clamp_(min=0)) * (bins > 0)

    if prefixes is not None and prefixes.shape[1] > 1:
        remaining = remaining + start_of(torch.searchsorted(prefixes, prefixes) * DIGITS)
    bins = torch.searchsorted(ends, remaining, right=True)
    return bins, remaining - start_of(bins)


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
