"""What a device can run."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

import torch

from binpool.alloc import simulation

from . import torch_passes
from .errors import TritonFailed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The scatter kernel's work per element grows with the buckets. Beyond this, torch's passes keep n log n.
_MOST_TRITON_BUCKETS = 128

_triton_failed = False


@functools.cache
def _runs_triton(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def passes_for(device: torch.device, buckets: int = 0) -> ModuleType:
    """`triton_passes` where it is the faster, else `torch_passes`. Call them inside `falls_back`."""
    if buckets > _MOST_TRITON_BUCKETS or _triton_failed or not _runs_triton(device):
        return torch_passes
    try:
        from . import triton_passes
    except Exception as error:  # a broken installation raises more than ImportError
        _give_up_triton(repr(error))
        return torch_passes
    return triton_passes


def falls_back(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Start `work` again if Triton fails in it. So it must be repeatable, and join no collective."""

    @functools.wraps(work)
    def attempt(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return work(*arguments, **options)
        except TritonFailed as error:
            _give_up_triton(str(error))
        return work(*arguments, **options)  # outside the handler, whose traceback holds the first tensors

    return attempt


def _give_up_triton(cause: str) -> None:
    global _triton_failed
    _triton_failed = True
    warnings.warn(
        f"binpool.ops will use torch's operations, which are slower, because Triton failed: {cause}",
        RuntimeWarning,
        stacklevel=1,
    )


def is_dry(device: torch.device) -> bool:
    """Whether kernels are skipped, as in a dry run, so that nothing read back may steer the work."""
    return device.type == "cuda" and simulation.dry()


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a small host tensor to `device`, without waiting for the work that is queued there."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("This operation needs the host as it runs, so a CUDA graph cannot capture it.")
    return tensor.to(device, non_blocking=True)


def upload(numbers: list[int], device: torch.device, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    if len(numbers) == 1:
        return torch.full((1,), numbers[0], dtype=dtype, device=device)
    return send(torch.tensor(numbers, dtype=dtype, device="cpu"), device)
