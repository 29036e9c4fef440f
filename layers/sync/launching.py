"""Launches the Triton kernels where that is possible. Each caller has torch's ops for everywhere else."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from typing import Any

import torch
from torch import Tensor

from ..eager import PLAIN

_failed = False


@functools.cache
def _has_triton(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def can_launch(*tensors: Any) -> bool:
    """Whether a kernel can be given these. Any but the first may be None."""
    device = tensors[0].device
    plain = all(each is None or (type(each) in PLAIN and each.device == device) for each in tensors)
    return plain and not _failed and _has_triton(device)


def tile(length: int) -> int:
    """The least power of two that covers `length`."""
    return 1 << (length - 1).bit_length()


def launch(name: str, programs: int, first: Tensor, *arguments: Any, **constants: int) -> bool:
    """False if nothing ran. Triton needs a C compiler and Python's headers, which a machine may lack."""
    global _failed
    try:
        from . import kernels

        with torch.cuda.device(first.device):
            getattr(kernels, name)[(programs,)](first, *arguments, **constants)
    except Exception as error:
        _failed = True
        warnings.warn(
            f"SyncBatchNorm will use torch's ops, with more launches, because Triton failed: {error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
    return not _failed
