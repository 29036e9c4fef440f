"""Measures allocators on programs: what each holds when there is room, and the smallest card that will do."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from ..processes.forks import ForkServer
from .contenders import Contender
from .playback import Playback, loop_library, play
from .program import Program

STEP = 0.005  # of the peak
_SMALLEST_STEP_BYTES = 2 << 20  # the driver's page
_ROOMY_BYTES = 80 << 30
_MAX_SCANNED_CARDS = 128
_MAX_SCANNED_EVENTS = 20_000_000


@dataclass(frozen=True)
class Outcome:
    roomy: Playback
    smallest_card_bytes: int | None  # None if even the roomy card is too small
    on_card: Playback | None


def fork_server() -> ForkServer:
    """The server that `compare` and `speed.nanoseconds` need."""
    return ForkServer(play.__module__)


def roomy_card(program: Program) -> int:
    return max(_ROOMY_BYTES, 4 * program.peak_bytes)


def compare(
    forks: ForkServer,
    programs: Sequence[tuple[Program, int | None]],
    contenders: Sequence[Contender],
    on_done: Callable[[], None] = lambda: None,
) -> list[dict[str, Outcome]]:
    """For each program, and a card to try it on if any, the outcome under each contender's label."""
    library = loop_library()

    def measure(program: Program, card: int | None, contender: Contender) -> Outcome:
        run = cache(lambda capacity: forks.call(play, library, program, contender, capacity))
        roomy = run(roomy_card(program))
        smallest = None
        if roomy.fits:
            smallest = smallest_card(lambda capacity: run(capacity).fits, program, roomy.held_bytes)
        on_card = None if card is None else run(card)
        if card is not None and run(card).fits:  # it may lie between two steps
            smallest = min(smallest or card, card)
        on_done()
        return Outcome(roomy, smallest, on_card)

    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 8))
    try:
        futures = [{c.label: pool.submit(measure, *pair, c) for c in contenders} for pair in programs]
        return [{label: future.result() for label, future in row.items()} for row in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # after an error, closing `forks` ends the rest


def smallest_card(fits: Callable[[int], bool], program: Program, held_bytes: int) -> int:
    """The smallest capacity that fits, in steps of half a percent of the peak. The roomy card is known to.

    A larger card can fail where a smaller one fits, because flushing a cache sooner changes all that follows.
    So the cards are tried in order, as far as is affordable, and only the rest by bisection.
    """
    step = max(STEP * program.peak_bytes, _SMALLEST_STEP_BYTES)
    enough, extra = held_bytes, int(step)
    while enough < roomy_card(program) and not fits(enough):  # an allocator may adapt to the card's size
        enough, extra = min(enough + extra, roomy_card(program)), 2 * extra
    steps = range(1, int((enough - program.peak_bytes) / step) + 1)
    cards = [*(int(program.peak_bytes + index * step) for index in steps), enough]
    scanned = min(_MAX_SCANNED_CARDS, _MAX_SCANNED_EVENTS // len(program.instructions), len(cards) - 1)
    for card in cards[:scanned]:
        if fits(card):
            return card
    return cards[bisect.bisect_left(cards, True, scanned, len(cards) - 1, key=fits)]
