"""Whether Triton can be used. Its users all have torch's operations to fall back on."""

from __future__ import annotations

import functools
import importlib.util
import warnings

import torch


@functools.cache
def _supports(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)  # Triton itself supports no older card


class TritonUse:
    """One user's kernels. Only a launch shows whether the machine can build them."""

    def __init__(self, otherwise: str) -> None:
        self._otherwise = otherwise
        self.failed = False

    def works_on(self, device: torch.device) -> bool:
        return not self.failed and _supports(device)

    def give_up(self, cause: str) -> None:
        """For the rest of the process."""
        self.failed = True
        message = f"{self._otherwise}, because Triton failed: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
