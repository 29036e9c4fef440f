"""Whether this process is on the simulated device. Imports no torch, and never initialises CUDA.

The loaded library is asked, because a variable can outlive it: a shell or a job script may pass
`BINPOOL_SIMULATE` on to a process that has a real GPU.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache


@cache
def _computes() -> Callable[[], int] | None:
    """The simulator's function, or None. The simulator is preloaded, so it cannot arrive later."""
    return getattr(ctypes.CDLL(None), "binpool_sim_computes", None)


def simulated() -> bool:
    """Whether CUDA's calls are answered by the simulator."""
    return _computes() is not None


def dry() -> bool:
    """Whether the simulator skips kernels, so that values on the device mean nothing."""
    computes = _computes()
    return computes is not None and not computes()
