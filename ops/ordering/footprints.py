"""Upper bounds on the bytes that torch's own operations take, their results included.

They decide whether torch's operation fits a budget, and how many rows it is given at a time. Tests compare
them with what torch allocates.
"""

from __future__ import annotations

import torch

from .partition import LONGEST_SORT

_NEVER = 1 << 63
_SORTED_IN_PLACE = 4096  # on CUDA, one thread block sorts a row this short
_SORTED_ONE_BY_ONE = 1_000_000


def sort(like: torch.Tensor, rows: int, length: int) -> int:
    size = like.itemsize
    if like.is_cpu:
        return (rows * (size + 8) + min(rows, torch.get_num_threads()) * 17) * length
    if length > LONGEST_SORT:
        return _NEVER
    copies = (not like.is_contiguous()) + (like.dtype == torch.bool)
    if length <= _SORTED_IN_PLACE:
        return rows * length * ((1 + copies) * size + 8) + 8 * length
    if rows == 1 or (length >= _SORTED_ONE_BY_ONE and like.is_contiguous()):
        return rows * length * ((1 + copies) * size + 8) + length * (size + 17)
    return rows * length * ((4 + copies) * size + 41)  # tagged with their rows, and sorted twice


def topk(like: torch.Tensor, rows: int, length: int, k: int, ordered: bool) -> int:
    results = rows * k * (like.itemsize + 8)
    if like.is_cpu:
        return results + min(rows, torch.get_num_threads()) * length * 16
    if length > LONGEST_SORT:
        return _NEVER
    # Each thread block, of 1,024 to 16,384 elements, has a histogram. They only stay short in a small tensor.
    histograms = min(rows * length, (16 << 20) + rows * length // 16) + rows * 2048 * (length > 512)
    dense_copy = 0 if like.is_contiguous() else rows * length * like.itemsize
    return results + dense_copy + histograms + (sort(like, rows, k) + 8 * rows * k if ordered else 0)


def kthvalue(like: torch.Tensor, rows: int, length: int) -> int:
    """Also `median` along a dimension."""
    results = rows * (like.itemsize + 8)
    if like.is_cpu:
        return results + rows * length * (like.itemsize + 8)
    if length > LONGEST_SORT:
        return _NEVER
    return results + (0 if like.is_contiguous() else rows * length * like.itemsize)
