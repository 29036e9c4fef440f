"""How much memory a workspace may take, and how much memory and time tuning itself may."""

from __future__ import annotations

import time
from dataclasses import dataclass

import torch

from binpool import alloc

from .. import native

SMALL = 1 << 20  # "almost no workspace": torch's kernels are always allowed this much
_LEAST_MARGIN = 64 << 20
_MODEST_SCRATCH = 32 << 20
_TUNING_SHARE, _TUNING_GRANT_SECONDS = 0.05, 1.0


@dataclass
class Settings:
    workspace: str | int = "free"
    tuning_seconds: float = 60.0


settings = Settings()


def deterministic_bytes(device: int) -> int:
    """The workspace of deterministic mode, which must not depend on the state of the card."""
    if isinstance(settings.workspace, int):
        return settings.workspace
    return SMALL if settings.workspace == "peak" else torch.cuda.get_device_properties(device).total_memory


def under_peak(device: int) -> int:
    """The workspace that cannot raise the peak if it is taken now, whatever the allocator rounds it to."""
    live, peak = native.usage(device)
    return peak - live - SMALL


@dataclass(frozen=True)
class Budget:
    """A device's memory at one moment, as levels of live bytes."""

    live: int
    peak: int
    ceiling: int  # where the card is full, less a margin

    @classmethod
    def take(cls, device: int) -> Budget:
        live, peak = native.usage(device)
        capacity = live + alloc.available(device)
        return cls(live, peak, capacity - max(_LEAST_MARGIN, capacity // 32))

    def workspace_bytes(self, level: int) -> int:
        """The budget of a call during which `level` bytes are live, its outputs included."""
        if settings.workspace == "peak":
            return max(self.peak - level, 0)
        free = max(self.ceiling - level, self.peak - level, 0)
        return min(free, settings.workspace) if isinstance(settings.workspace, int) else free

    def tuning_bytes(self, frugal: bool) -> int:
        """What scratch tensors and a workspace may take together: the peak rises by the budget at most."""
        rise = self.workspace_bytes(self.peak)
        return self.peak - self.live + (min(rise, _MODEST_SCRATCH) if frugal else rise)


class Allowance:
    """The time for tuning shapes that came after a layer's first pass: a fixed share of the job's own."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._tuning = self._charged = 0.0

    def spend(self, seconds: float, charged: bool) -> None:
        self._tuning += seconds
        if charged:
            self._charged += seconds

    def has_time(self) -> bool:
        working = time.monotonic() - self._started - self._tuning
        return self._charged < _TUNING_GRANT_SECONDS + _TUNING_SHARE * working
