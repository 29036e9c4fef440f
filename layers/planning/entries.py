"""The planner's memory: an entry for each problem that it has met, up to a limit."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..cudnn import Plan
from .problem import Flags, Problem
from .sites import Site

MOST_ENTRIES = 2048
_MOST_SITES = 16384


@dataclass(eq=False)
class Entry:
    problem: Problem
    flags: Flags
    early: bool  # met in a layer's first pass, when there was no budget to go by
    reason: str = "not tuned yet"
    tuned: bool = False
    cramped: bool = False
    ladder: list[Plan] = field(default_factory=list)
    budget_bytes: int | None = None
    level: int = 0  # the most live bytes during a call, outputs included
    passes_seen: int = 0
    last_pass: int = 0
    first_kernel: str = "torch"
    first_workspace_bytes: int | None = None
    torch_allowed: int | None = None  # None where torch has no kernel within a cap
    torch_workspace_bytes: int = 0
    torch_seconds: float | None = None

    @property
    def refusal(self) -> str | None:
        return self.problem.refusal or (None if self.flags.aligned else "a tensor is not aligned to 16 bytes")


class Entries:
    """Layers with the same problem share an entry. Each keeps its own index of them, for the fast path."""

    def __init__(self) -> None:
        self.sites: dict[Site, None] = {}  # they outlive their layers, so that a dump at exit has them
        self._entries: dict[tuple[object, ...], Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, site: Site, problem: Problem, flags: Flags) -> Entry:
        key = (problem.description, problem.pass_name, problem.device, *flags)
        if key not in self._entries:
            if len(self._entries) >= MOST_ENTRIES:
                self._evict()
            self._entries[key] = Entry(problem, flags, early=problem.pass_name not in site.finished)
        if site not in self.sites and len(self.sites) >= _MOST_SITES:
            oldest = next(iter(self.sites))
            del self.sites[oldest]
            oldest.entries, oldest.shortcuts = {}, {}
        self.sites[site] = None
        site.entries[key] = self._entries[key]
        return self._entries[key]

    def drop_shortcuts(self) -> None:
        for site in self.sites:
            site.shortcuts = {}

    def clear(self) -> None:
        self.drop_shortcuts()
        self._entries.clear()
        for site in self.sites:
            site.entries, site.finished = {}, set()
        self.sites.clear()

    def _evict(self) -> None:
        """Forget the quarter that has gone unused for longest."""
        self.drop_shortcuts()
        by_age = sorted(self._entries.items(), key=lambda item: (item[1].last_pass, item[1].tuned))
        self._entries = dict(by_age[len(by_age) // 4 :])
        for site in self.sites:
            site.entries = {key: entry for key, entry in site.entries.items() if key in self._entries}
