"""Chooses between Triton's passes over a row and torch's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

from binpool.alloc.triton_probe import TritonUse

from . import torch_passes
from .errors import TritonFailed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The scatter kernel's work per element grows with the buckets. Beyond this, torch's passes keep n log n.
_MOST_TRITON_BUCKETS = 128

triton = TritonUse("binpool.ops will use torch's operations, which are slower")


def passes_for(device: torch.device, buckets: int = 0) -> ModuleType:
    """`triton_passes` where it is the faster, else `torch_passes`. Call them inside `falls_back`."""
    if buckets > _MOST_TRITON_BUCKETS or not triton.works_on(device):
        return torch_passes
    try:
        from . import triton_passes
    except Exception as error:  # a broken installation raises more than ImportError
        triton.give_up(repr(error))
        return torch_passes
    return triton_passes


def falls_back(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Start `work` again if Triton fails in it. So it must be repeatable, and join no collective."""

    @functools.wraps(work)
    def attempt(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return work(*arguments, **options)
        except TritonFailed as error:
            triton.give_up(str(error))
        return work(*arguments, **options)  # outside the handler, whose traceback holds the first tensors

    return attempt
