"""Asking things of a device without waiting for it."""

from __future__ import annotations

import torch

from binpool.alloc import simulation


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
