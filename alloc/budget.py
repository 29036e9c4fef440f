"""For code that plans its memory: what is free, a cap on what it takes, and a measure of what it took."""

from __future__ import annotations

import threading
from ctypes import c_int64
from typing import Any, ClassVar

from . import adapter, core
from .sizes import parse_size


def available(device: Any = None) -> int:
    """The bytes that could be allocated on `device` now: idle and free memory, inside any limit.

    Also works under torch's allocator. It asks the driver, so keep it off hot paths.
    """
    if adapter.installed():
        return core.available(adapter.core_of(device))
    import torch

    index = adapter.device_index(device)
    free, total = torch.cuda.mem_get_info(index)
    if torch.cuda.get_allocator_backend() != "native":
        return free
    figures = torch.cuda.memory_stats_as_nested_dict(index)
    held, active, split = (
        figures[f"{name}_bytes"]["all"]["current"] for name in ("reserved", "active", "inactive_split")
    )
    with torch.cuda.device(index):  # torch 2.9 would leave that device current
        allowed = int(torch.cuda.get_per_process_memory_fraction(index) * total)
    return max(0, min(free + held, allowed) - active - split)


class cap:
    """Inside the block, this thread's net new bytes may not pass `nbytes`.

    A request past the cap raises `torch.OutOfMemoryError` at once: nothing is flushed and no observer is
    told. Each request counts as a multiple of 512 bytes. Caps nest. Afterwards `peak_bytes` is the most
    that the thread had added.

    Under torch's allocator nothing is capped, and `peak_bytes` is an upper bound: all that was allocated on
    the current device meanwhile.
    """

    __slots__ = ("_before", "_limit", "peak_bytes")

    def __init__(self, nbytes: int | str) -> None:
        plain = type(nbytes) is int and 0 <= nbytes < 2**63
        self._limit = nbytes if plain else parse_size(nbytes, "cap")
        self.peak_bytes = 0

    def __enter__(self) -> cap:
        self._before = None if adapter.installed() else _allocated_so_far()
        if self._before is None and not adapter.library().binpool_push_cap(self._limit):
            raise RecursionError("Caps nest at most 32 deep.")
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is None:
            self.peak_bytes = adapter.library().binpool_pop_cap()
        else:
            self.peak_bytes = max(0, _allocated_so_far() - self._before)


def _allocated_so_far() -> int:
    import torch

    if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
        return 0
    return torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["allocated"]


class measure:
    """`with measure() as m:` gives in `m.peak_bytes` how far live bytes rose above their level at entry.

    It sees all threads on one device, the current one by default. Measures nest and overlap, and leave
    torch's own peak statistics alone.
    """

    _lock = threading.Lock()
    _open: ClassVar[list[measure]] = []

    def __init__(self, device: Any = None) -> None:
        self._core = adapter.core_of(device)
        self._start = self._peak = 0

    def __enter__(self) -> measure:
        with self._lock:
            self._start = self._peak = self._collect()
            self._open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._collect()
            self._open.remove(self)

    @property
    def peak_bytes(self) -> int:
        with self._lock:
            self._collect()
        return self._peak - self._start

    def _collect(self) -> int:
        """Hand the core's one recent peak to every open measure, restart it, and return the live bytes."""
        figures = (c_int64 * 2)()
        core.library().binpool_restart_recent_peak(self._core, figures)
        for each in self._open:
            if each._core == self._core:
                each._peak = max(each._peak, figures[0])
        return figures[1]
