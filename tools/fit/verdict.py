"""Whether a command fits, and how sure that is.

The dry run guesses each value that the script reads. To learn whether a guess mattered, the script is run
again with the other guess, and the sizes of its tensors are compared.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..traces.stacks import short_path
from .dry_run import DryRun
from .messages import Guesses

Runner = Callable[[list[str], int, Guesses], DryRun]  # the command, the card's bytes, the guesses

ROOMY = 1 << 40
_MOST_RETRIES = 4
_VARIATION = 1.01


@dataclass
class Verdict:
    run: DryRun  # the one whose peak is the answer
    ran_out: bool
    doubts: list[str] = field(default_factory=list)  # why the peak may be too low
    bounds: list[str] = field(default_factory=list)  # why it may be too high

    @property
    def certainty(self) -> str:
        return "unknown" if self.doubts else "upper bound" if self.bounds else "exact"

    @property
    def fits(self) -> bool | None:
        if self.ran_out:
            return None if self.bounds else False
        return None if self.doubts else True


class Examiner:
    """Runs one script, and remembers which guesses its own checks refuse."""

    def __init__(self, run: Runner, memory: int) -> None:
        self._run, self.memory = run, memory
        self._guesses = Guesses()
        # The lines where one answer makes the script stop, as `assert finite` does.
        self._checks: set[str] = set()

    def run(self, command: list[str], memory: int | None = None) -> DryRun:
        first = latest = self._run(command, memory or self.memory, self._guesses)
        guesses, checks = self._guesses, set(self._checks)
        for _ in range(_MOST_RETRIES):
            last = latest.places("booleans_read")[-1:]
            if latest.ending != "error" or not last or last[0] in checks:
                break
            checks.update(last)
            guesses = replace(guesses, true_at=(*guesses.true_at, *last))
            latest = self._run(command, memory or self.memory, guesses)
        if latest.ending == "error":
            return first
        self._guesses, self._checks = guesses, checks
        return latest

    def judge(self, command: list[str], run: DryRun) -> Verdict:
        """`run` is that of `command` on the real card."""
        memory, verdict = self.memory, Verdict(run, run.ending == "out of memory")
        if verdict.ran_out:
            memory = max(ROOMY, 2 * memory)
            run = verdict.run = self.run(command, memory)
        if run.completed:
            self._vary_numbers(command, memory, verdict)
            self._vary_booleans(command, memory, verdict)
        else:
            verdict.doubts.append(f"The run stopped early: {run.message.rstrip('.')}.")
        _read_the_run(verdict)
        return verdict

    def _vary_numbers(self, command: list[str], memory: int, verdict: Verdict) -> None:
        places = verdict.run.places("numbers_read")
        if places and verdict.run.ending != "time":
            other = self._run(command, memory, replace(self._guesses, number=2))
            if not other.completed or other.shapes != verdict.run.shapes:
                verdict.doubts.append(
                    f"Sizes depend on a number that a dry run lacks, read at {_some(places)}."
                )

    def _vary_booleans(self, command: list[str], memory: int, verdict: Verdict) -> None:
        for attempt in range(_MOST_RETRIES + 1):
            free = [place for place in verdict.run.places("booleans_read") if place not in self._checks]
            if not free:
                return
            other = self._run(
                command, memory, replace(self._guesses, true_at=(*self._guesses.true_at, *free))
            )
            last = other.places("booleans_read")[-1:]
            if other.ending != "error" or not last or last[0] not in free or attempt == _MOST_RETRIES:
                break
            self._checks.update(last)
        if other.completed and other.shapes == verdict.run.shapes:
            return
        seen = {*free, *self._checks}
        if other.completed and len(free) == 1 and seen.issuperset(other.places("booleans_read")):
            verdict.bounds.append(
                f"The branch at {_some(free)} depends on values: the larger way is counted."
            )
            verdict.run = max(verdict.run, other, key=lambda run: run.peak)
        else:
            verdict.doubts.append(f"Sizes depend on branches that a dry run cannot decide, at {_some(free)}.")


def _read_the_run(verdict: Verdict) -> None:
    run = verdict.run
    if places := run.places("bounded"):
        verdict.bounds.append(f"Shapes that depend on values took their largest size, at {_some(places)}.")
    if run.ending == "time":
        verdict.doubts.append("The time ran out before the steps were done. Raise --seconds.")
    if libraries := sorted({name for report in run.reports for name in report.uncounted}):
        verdict.doubts.append(f"The workspaces of {' and '.join(libraries)} are not simulated.")
    # The first step lacks the optimiser's state, and the second may hold the first one's leftovers.
    steady = [report.step_peaks[2:] for report in run.reports]
    if any(peaks and max(peaks) > _VARIATION * min(peaks) for peaks in steady):
        verdict.doubts.append(
            "The peak changes from step to step, so a later step may need more. Raise --steps."
        )


def _some(places: list[str]) -> str:
    return ", ".join(map(short_path, places[:3])) + (
        f" and {len(places) - 3} more" if len(places) > 3 else ""
    )
