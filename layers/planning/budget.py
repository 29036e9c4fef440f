"""How much memory a workspace, and tuning itself, may take."""

from __future__ import annotations

from dataclasses import dataclass

from binpool import alloc

from .. import native

SMALL = 1 << 20  # "almost no workspace": torch's kernels are always allowed this much
_DETERMINISTIC = 256 << 20
_LEAST_MARGIN = 64 << 20
_MODEST_SCRATCH = 32 << 20


@dataclass
class Settings:
    workspace: str | int = "free"
    tuning_seconds: float = 60.0


settings = Settings()


def deterministic_bytes() -> int:
    """The workspace of deterministic mode, which must not depend on the state of the card."""
    return {"free": _DETERMINISTIC, "peak": SMALL}.get(settings.workspace, settings.workspace)  # type: ignore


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
