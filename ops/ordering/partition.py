"""Sorts a row too long to sort at once: a stable sample sort whose only large buffers are its outputs.

A sample gives splitters. One pass counts the buckets between them, another moves each element to its
bucket's place in the outputs, and torch then sorts the buckets one at a time. A key that is too frequent
gets a bucket to itself, which needs no sorting however large it is. The counts are checked before anything
is moved, so an unlucky sample costs one more pass and never more memory. The host waits twice: for the
sample and for the counts.
"""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch

from ..device import is_dry, send, upload
from . import radix
from .keys import Order, bits_of
from .passes import falls_back, passes_for

LONGEST_SORT = 2**31 - 1
"""torch's CUDA sort refuses longer rows."""

_SHORTEST_BUCKET = 32
_FREE_SAMPLES = 1 << 15  # this many are part of the fixed overhead
_FEWEST_PER_BUCKET, _MOST_PER_BUCKET = 256, 1024  # samples
_ATTEMPTS = 16


def _headroom(per_bucket: int) -> float:
    """A bucket's capacity over its expected size: six standard deviations."""
    return 1 + 6 / math.sqrt(per_bucket)


def _bucket_bytes(itemsize: int) -> int:
    """Per element: a dense copy, torch's results, its input indices, and its second buffer of both."""
    return 3 * itemsize + 25


def least_budget(length: int, itemsize: int) -> int:
    """The smallest budget for a row: one bucket, and room to sample all the others. It grows as sqrt(n)."""
    demand = _FEWEST_PER_BUCKET * _headroom(_FEWEST_PER_BUCKET) * length
    capacity = max(math.ceil(min(demand / _FREE_SAMPLES, math.sqrt(demand))), _SHORTEST_BUCKET)
    return capacity * _bucket_bytes(itemsize)


@falls_back
def sort_row(
    row: torch.Tensor,
    order: Order,
    values: torch.Tensor | None,
    indices: torch.Tensor | None,
    budget: int,
    ordered: bool = True,
) -> None:
    """Fill the outputs with the start of the row's stable order; unless `ordered`, in any order.

    Temporaries stay within `budget`, given `least_budget`, and for short outputs `radix.LEAST_BYTES`.
    """
    kept = len(next(output for output in (values, indices) if output is not None))
    capacity = min(budget // _bucket_bytes(row.itemsize), LONGEST_SORT)
    last_key = order.highest if kept == len(row) else _key_of_rank(row, order, kept - 1, budget)
    for attempt in range(_ATTEMPTS):
        sampled = _sample_edges(row, order, capacity, attempt) if ordered and kept > capacity else set()
        edges = _complete(sampled, order, last_key)
        splitters = upload(edges[1:-1], row.device, bits_of(row).dtype)
        passes = passes_for(row.device, len(edges) - 1)
        counts = passes.count_buckets(bits_of(row), order, splitters, budget)
        unsorted = _unsorted(counts, edges, kept, capacity) if ordered else []
        if all(bucket.stop - bucket.start <= capacity for bucket in unsorted):
            break
    else:
        raise RuntimeError("The input keeps changing while it is being sorted. Is another thread writing it?")
    moved = None if values is None else bits_of(values)
    passes.scatter_buckets(bits_of(row), order, splitters, _starts(counts), kept, moved, indices, budget)
    del counts
    for bucket in unsorted:
        _sort_bucket(
            row, order, *(None if output is None else output[bucket] for output in (values, indices))
        )


def _key_of_rank(row: torch.Tensor, order: Order, rank: int, budget: int) -> int:
    value, _ = radix.select(radix.Rows(row, 0, order), [rank], budget)
    return int(order.keys(bits_of(value.cpu())))


def _sample(row: torch.Tensor, order: Order, size: int, seed: int) -> np.ndarray:
    """Sorted keys: one from a random place in each of `size` equal stretches, so no pattern can hide."""
    places = np.random.default_rng(seed).random(size)
    places += np.arange(size)
    places *= len(row) / size
    positions = torch.from_numpy(places.astype(np.int64)).clamp_(max=len(row) - 1)
    del places
    keys = order.keys(bits_of(row).gather(0, send(positions, row.device)).cpu()).numpy()
    keys.sort()
    return keys


def _sample_edges(row: torch.Tensor, order: Order, capacity: int, attempt: int) -> set[int]:
    """Keys at which buckets begin, such that each probably fits `capacity` or holds a single key."""
    wanted = math.ceil(_MOST_PER_BUCKET * _headroom(_MOST_PER_BUCKET) * len(row) / capacity)
    keys = _sample(row, order, min(wanted, max(capacity, _FREE_SAMPLES), len(row)), attempt)
    at_capacity = len(keys) * capacity / len(row)
    # Solves step * _headroom(step) = at_capacity. A sample of the whole row needs no headroom.
    step = at_capacity if len(keys) == len(row) else (math.sqrt(at_capacity + 9) - 3) ** 2
    step = max(int(step * 0.8**attempt), 1)
    edges, start = set(), 0
    while start + step < len(keys):
        key = keys[start + step]
        edges.add(int(key))
        if key == keys[start]:
            edges.add(int(key) + 1)
        start = int(keys.searchsorted(key, side="right" if key == keys[start] else "left"))
    return edges


def _complete(sampled: set[int], order: Order, last_key: int) -> list[int]:
    """All edges in order, both ends included.

    The last key kept gets its own bucket, which can be cut anywhere. So does NaN, which torch's CUDA sort
    would order by sign and payload.
    """
    edges = sampled | {order.lowest, last_key, last_key + 1}
    if order.infinity:
        edges |= {order.nan_key, order.nan_key + 1}
    return sorted({edge for edge in edges if edge <= last_key + 1} | {order.highest + 1})


def _unsorted(counts: torch.Tensor, edges: list[int], kept: int, capacity: int) -> list[slice]:
    """The buckets' places in the outputs, without those that are in order already."""
    if is_dry(counts.device):  # take the most memory that real values could
        return [slice(start, min(start + capacity, kept)) for start in range(0, kept, capacity)]
    places = itertools.pairwise([0, *itertools.accumulate(counts.sum(0).tolist())])
    return [
        slice(start, stop)
        for (start, stop), (low, high) in zip(places, itertools.pairwise(edges), strict=True)
        if high - low > 1 and start + 1 < stop <= kept
    ]


def _starts(counts: torch.Tensor) -> torch.Tensor:
    """Where each span begins to write in each bucket: after earlier buckets, then after earlier spans."""
    sizes = counts.sum(0)
    return counts.cumsum(0).sub_(counts).add_(sizes.cumsum(0) - sizes)


def _sort_bucket(
    row: torch.Tensor, order: Order, values: torch.Tensor | None, indices: torch.Tensor | None
) -> None:
    if values is None:
        assert indices is not None
        values = bits_of(row).gather(0, indices).view(row.dtype)
    if order.is_unsigned:  # CUDA cannot sort the wider ones, but their keys are signed
        values = bits_of(values).bitwise_xor_(order.lowest)
    in_order, sources = values.sort(stable=True, descending=order.descending)
    values.copy_(in_order.bitwise_xor_(order.lowest) if order.is_unsigned else in_order)
    del in_order, values
    if indices is not None:
        torch.gather(indices.clone(), 0, sources, out=indices)
