"""Times allocators on a program, side by side."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from ..processes.forks import ForkServer
from .contenders import Contender
from .playback import loop_library, timed
from .program import Program
from .search import roomy_card

_ROUNDS = 3
_PASSES = 2
_ALLOCATIONS_IN_A_PASS = 30_000  # for each thread, so that the threads do overlap


def nanoseconds(
    forks: ForkServer, program: Program, contenders: Sequence[Contender], threads: int
) -> dict[str, float]:
    """By label, the median time for an allocation and its free. The contenders take turns, round by round."""
    repeats = max(round(_ALLOCATIONS_IN_A_PASS / program.allocations), 1)
    capacity = threads * roomy_card(program)
    samples: dict[str, list[float]] = {contender.label: [] for contender in contenders}
    for _ in range(_ROUNDS):
        for contender in contenders:
            arguments = (program, contender, capacity, threads, repeats, _PASSES)
            samples[contender.label] += forks.call(timed, loop_library(), *arguments)
    return {label: statistics.median(times) for label, times in samples.items()}
