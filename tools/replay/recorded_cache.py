"""Leads torch's allocator into the very segments and gaps with which a snapshot's history begins.

The live blocks alone are not enough to repeat a failure that came of earlier fragmentation. So each segment
is requested whole and freed, then filled from end to end, with fillers where it was idle. Best fit then has
only one place for each request. When every segment is full, the fillers are freed.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from ..traces import Op, Timeline
from .program import INSTRUCTION, Program, replayed_streams

# torch's rules: requests are rounded, small ones share small segments, and large ones leave no small rest.
_ROUNDING = 512
_SMALL_REQUEST = 1 << 20
_SMALL_SEGMENT = 2 << 20
_SMALLEST_EXACT_SEGMENT = 10 << 20

Piece = tuple[int | None, int]  # a block's number, or None for a gap; and its bytes


def with_recorded_cache(program: Program, timeline: Timeline) -> Program | None:
    """`program` with that beginning, or None if the history does not begin in torch's default segments."""
    start = timeline.events[: timeline.start]
    segments = start[start["op"] == Op.MAP]
    blocks = np.sort(start[start["op"] == Op.ALLOC], order="address")
    if not (timeline.plain_segments and len(segments)):
        return None
    numbers = itertools.count(len(timeline.births) + 1)
    rows, fillers, placed = [], [], 0
    for segment, stream in zip(segments, replayed_streams(segments).tolist(), strict=True):
        address, nbytes = int(segment["address"]), int(segment["bytes"])
        low, high = np.searchsorted(blocks["address"], np.array([address, address + nbytes], np.uint64))
        if (pieces := _pieces(address, nbytes, blocks[low:high])) is None:
            return None
        whole, placed = next(numbers), placed + high - low
        rows += [(Op.ALLOC, stream, whole, _SMALL_REQUEST if nbytes == _SMALL_SEGMENT else nbytes)]
        rows += [(Op.FREE, 0, whole, 0)]
        for block, size in pieces:
            if block is None:
                fillers.append(block := next(numbers))
            rows.append((Op.ALLOC, stream, block, size))
    if placed != len(blocks):
        return None
    rows += [(Op.FREE, 0, filler, 0) for filler in fillers]
    instructions = np.concatenate([np.array(rows, INSTRUCTION), program.instructions[len(blocks) :]])
    return replace(program, instructions=instructions)


def _pieces(start: int, nbytes: int, blocks: np.ndarray) -> list[Piece] | None:
    """The requests that fill one segment, or None if torch's default settings would not have made it."""
    small = nbytes == _SMALL_SEGMENT
    if not small and nbytes < _SMALLEST_EXACT_SEGMENT:
        return None
    addresses = [*blocks["address"].tolist(), start + nbytes]
    pieces = _gap(addresses[0] - start, small)
    for block, (address, following) in zip(blocks, itertools.pairwise(addresses), strict=True):
        size = -(-int(block["bytes"]) // _ROUNDING) * _ROUNDING
        rest = following - address - size
        if rest < 0 or small != (size <= _SMALL_REQUEST):
            return None
        if not small and rest <= _SMALL_REQUEST:
            size, rest = size + rest, 0
        pieces += [(int(block["block"]), size), *_gap(rest, small)]
    return pieces


def _gap(nbytes: int, small: bool) -> list[Piece]:
    sizes = [_SMALL_REQUEST, nbytes - _SMALL_REQUEST] if small and nbytes > _SMALL_REQUEST else [nbytes]
    return [(None, size) for size in sizes if size]
