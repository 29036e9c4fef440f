"""The simulator's library in this process."""

from __future__ import annotations

import ctypes
from functools import cache

from binpool.alloc import SetupError
from binpool.alloc.simulation import simulated


def active() -> bool:
    """Whether this process is on the simulator."""
    return simulated()


@cache
def native() -> ctypes.CDLL:
    """The simulator that was preloaded into this process."""
    if not active():
        raise SetupError("This process is not on the simulator. Start it with `binpool run --simulate h100`.")
    return ctypes.CDLL("libcuda.so.1")
