"""One replay on one card. Each of these needs a process of its own: call them through `Forks`."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from binpool.alloc import SetupError
from binpool.alloc.toolchain import NATIVE, build_against_torch

from .. import sim
from .contenders import Contender
from .program import Program

# Microseconds for each handle, from published measurements. docs/benchmarks.md gives the sources.
COSTS = {"create": 29, "map": 2, "set access": 38, "unmap": 34, "release": 23, "malloc": 223, "free": 75}
_WARMING_PASSES = 1


@dataclass(frozen=True)
class Trial:
    fits: bool
    completed: int  # instructions
    held_bytes: int  # at the peak, as the driver counts
    driver_calls: int
    driver_ms: float  # modelled


@cache
def loop_library() -> Path:
    return build_against_torch("libbinpool_replay.so", [NATIVE / "replay" / "loop.cpp"], ["-pthread"])


def trial(library: Path, program: Program, contender: Contender, capacity: int) -> Trial:
    _prepare(contender, capacity)
    completed = ctypes.c_size_t()
    with sim.counting() as counted:
        _run(library, "binpool_replay_once", program, ctypes.byref(completed))
    handles = {
        "create": counted.calls["cuMemCreate"],
        "map": counted.calls["cuMemMap"],
        "set access": counted.handles_granted,
        "unmap": counted.handles_unmapped,
        "release": counted.calls["cuMemRelease"],
        "malloc": counted.calls["cudaMalloc"] + counted.calls["cuMemAlloc"],
        "free": counted.calls["cudaFree"] + counted.calls["cuMemFree"],
    }
    microseconds = sum(COSTS[name] * count for name, count in handles.items())
    fits = completed.value == len(program.instructions)
    return Trial(fits, completed.value, sim.memory().peak, sum(handles.values()), microseconds / 1000)


def timed(
    library: Path,
    program: Program,
    contender: Contender,
    capacity: int,
    threads: int,
    repeats: int,
    passes: int,
) -> list[float]:
    """For each pass after the cache is warm, the nanoseconds for one allocation and its free."""
    _prepare(contender, capacity)
    seconds = (ctypes.c_double * (_WARMING_PASSES + passes))()
    _run(library, "binpool_replay_timed", program, threads, repeats, len(seconds), seconds)
    return [each * 1e9 / (program.allocations * threads * repeats) for each in seconds[_WARMING_PASSES:]]


def _prepare(contender: Contender, capacity: int) -> None:
    import torch

    sim.configure(memory=max(capacity, 2 << 20))
    contender.install()
    torch.cuda.init()


def _run(library: Path, name: str, program: Program, *arguments: object) -> None:
    function = getattr(ctypes.CDLL(str(library)), name)
    function.restype = ctypes.c_char_p
    instructions = program.instructions
    if error := function(
        ctypes.c_void_p(instructions.ctypes.data), ctypes.c_size_t(len(instructions)), *arguments
    ):
        reason = error.decode(errors="replace").splitlines()[0]
        raise SetupError(f"The replay of {program.name} failed: {reason}")
