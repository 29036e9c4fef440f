"""How many bytes of temporaries a call may hold, beyond its inputs and outputs."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import torch

from binpool import alloc

Size = int | float | str

OVERHEAD = 2 << 20
"""What every bound leaves out: samples, cursors and the rounding of small tensors."""

TRIFLE = 1 << 20
"""Work this small is done without asking the driver what is free."""

# Free memory is not one block, and other threads allocate too.
_USABLE_SHARE = 0.85

_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


class BudgetError(ValueError):
    """`budget` is too small for one unit of work. `least` is the smallest that would do, in bytes."""

    def __init__(self, message: str, least: int = 0) -> None:
        super().__init__(message)
        self.least = least


class Budget:
    """The caller's `budget=`, or else what is free on `device` once `outputs` bytes are allocated."""

    def __init__(self, given: Size | None, device: torch.device, outputs: int = 0) -> None:
        self.given = None if given is None else alloc.parse_size(given, "budget")
        self.device = device
        self.outputs = outputs

    @cached_property
    def bytes(self) -> int:
        if self.given is not None:
            return self.given
        free = alloc.available(self.device.index) if self.device.type == "cuda" else host_available()
        return max(int((free - self.outputs) * _USABLE_SHARE), 0)

    def fits(self, nbytes: int) -> bool:
        return (self.given is None and nbytes <= TRIFLE) or nbytes <= self.bytes

    def require(self, least: int, work: str) -> int:
        """Return the budget in bytes, or raise if it is under `least`, which `work` needs."""
        if self.fits(least):
            return max(self.bytes, least)
        needs = f"{work} needs at least {least} bytes ({alloc.format_size(least)}) of temporaries"
        if self.given is not None:
            raise BudgetError(
                f"budget={self.given} is too small: {needs}. Pass budget={least} or more.", least
            )
        raise torch.OutOfMemoryError(
            f"{self.device.type.upper()} out of memory. {needs}, but {self.device} has "
            f"{alloc.format_size(self.bytes)} to spare after {alloc.format_size(self.outputs)} of outputs. "
            "Free some tensors first."
        )


def _field(path: Path, name: str) -> int:
    return next(int(line.split()[1]) for line in path.read_text().splitlines() if line.split()[0] == name)


def host_available(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes of host memory that this process could take, inside its container's limit if it has one."""
    free = _field(Path("/proc/meminfo"), "MemAvailable:") * 1024
    for limit, usage, unreclaimable in _CGROUP_FILES:
        try:
            free = min(free, int((cgroup / limit).read_text()) - _field(cgroup / usage, unreclaimable))
        except (OSError, ValueError, StopIteration):  # no such controller, or a limit of "max"
            continue
    return free
