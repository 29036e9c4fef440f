"""`binpool bench memory`: what each allocator holds, the card it needs, its driver time and its speed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..commands.replay import AllocatorOption, chosen_timeline
from ..console import JsonFlag, UserError, progress, show, show_json, table

if TYPE_CHECKING:
    from rich.progress import Progress

    from ..replay import Contender, Forks, Outcome, Program

TIGHT_CARD = 1.05  # of peak live
THREADS = (1, 4)


def command(
    traces: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TRACE]...",
            help="Traces, snapshots or names of built-in programs. The default is every built-in program.",
        ),
    ] = None,
    allocator: AllocatorOption = None,
    speed: Annotated[bool, typer.Option(help="Also time allocating and freeing.")] = True,
    json: JsonFlag = False,
) -> None:
    """Compare the allocators on whole programs, and hold binpool to its targets.

    Always simulated, since the card's size must vary. The status is 1 if a target is missed.

    Example: binpool bench memory resnet50 my.trace --allocator binpool:page_size=8MiB --allocator expandable
    """
    from ..replay import Forks, compare, parse_contenders
    from ._memory_targets import judge

    contenders = parse_contenders(allocator)
    names = _checked(traces)
    with progress() as bar, Forks() as forks:
        programs = _load(names, bar)
        task = bar.add_task("Finding the smallest cards", total=len(programs) * len(contenders))
        cards = [(program, int(TIGHT_CARD * program.peak_bytes)) for program in programs]
        outcomes = compare(forks, cards, contenders, lambda: bar.advance(task))
        rows = [_row(*pair) for pair in zip(programs, outcomes, strict=True)]
        if speed:
            _add_speeds(forks, programs, contenders, rows, bar)
    targets = [target for each in contenders if each.name == "binpool" for target in judge(each.label, rows)]
    if json:
        header = {"format": "binpool-bench-memory", "version": 1, "simulated": True}
        show_json({**header, "programs": rows, "targets": targets})
    else:
        show(*_tables(rows, targets))
    raise typer.Exit(int(any(not target["met"] for target in targets)))


def _checked(given: list[str] | None) -> list[str]:
    from ._recordings import NAMES

    for name in given or ():
        if name not in NAMES and not Path(name).expanduser().exists():
            raise UserError(f"{name} is neither a file nor a built-in program ({', '.join(NAMES)}).")
    return list(dict.fromkeys(given or NAMES))


def _load(names: list[str], bar: Progress) -> list[Program]:
    from ..replay import Program
    from ..traces import read
    from ._recordings import NAMES, VARIANTS, recordings

    built_in = [name for name in names if name in NAMES]
    task = bar.add_task("Recording the programs", total=len(built_in), visible=bool(built_in))
    paths = recordings(built_in, lambda: bar.advance(task))
    programs = []
    for name in bar.track(names, description="Reading the traces"):
        capture = read(paths.get(name, name))
        short_name = capture.name.removesuffix(".gz").rsplit(".", 1)[0]
        program = Program.of(short_name, chosen_timeline(capture, None))
        programs.append(replace(program, name=name, habit=VARIANTS[name][1]) if name in VARIANTS else program)
    return programs


def _row(program: Program, outcomes: dict[str, Outcome]) -> dict[str, Any]:
    return {
        "program": program.name,
        "peak_live_bytes": program.peak_bytes,
        "allocations": program.allocations,
        "streams": program.streams,
        "habit": program.habit.value,
        "allocators": {
            label: {
                "held_bytes": outcome.roomy.held_bytes if outcome.roomy.fits else None,
                "smallest_card_bytes": outcome.smallest_card_bytes,
                "roomy_driver_ms": outcome.roomy.driver_ms,
                "later_driver_ms": outcome.roomy.later_driver_ms,
                "tight_driver_ms": tight.driver_ms if (tight := outcome.on_card) and tight.fits else None,
                "nanoseconds": {},  # by the number of threads
            }
            for label, outcome in outcomes.items()
        },
    }


def _add_speeds(
    forks: Forks,
    programs: list[Program],
    contenders: list[Contender],
    rows: list[dict[str, Any]],
    bar: Progress,
) -> None:
    from ..replay import Habit
    from ..replay.speed import nanoseconds

    # With CUB's defaults most requests go to the driver, so its time here would be the simulator's own.
    timed = [each for each in contenders if each.name != "cub" or each.options]
    plain = [pair for pair in zip(programs, rows, strict=True) if pair[0].habit is Habit.NONE]
    jobs = [(program, row, threads) for program, row in plain for threads in THREADS]
    for program, row, threads in bar.track(jobs, description="Timing"):
        for label, each in nanoseconds(forks, program, timed, threads).items():
            row["allocators"][label]["nanoseconds"][str(threads)] = each


def _tables(rows: list[dict[str, Any]], targets: list[dict[str, Any]]) -> Iterator[object]:
    from ..traces.stacks import printable

    labels = list(rows[0]["allocators"])
    title = (
        "Simulated. Over peak live: held on a roomy card / smallest card / modelled driver ms on a card of "
    )
    memory = table(f"{title}{TIGHT_CARD}", "program", "live MiB", *labels)
    timed = [label for label in labels if any(row["allocators"][label]["nanoseconds"] for row in rows)]
    speed = table("Simulated. ns to allocate and free: 1 thread / 4 threads", "program", *timed)
    for row in rows:
        name, peak, results = printable(row["program"]), row["peak_live_bytes"], row["allocators"]
        memory.add_row(name, f"{peak >> 20:,}", *(_memory_cell(results[label], peak) for label in labels))
        if any(times := [results[label]["nanoseconds"].values() for label in timed]):
            speed.add_row(name, *(" / ".join(f"{each:5,.0f}" for each in pair) for pair in times))
    yield from (memory, speed) if timed else (memory,)
    if targets:
        verdicts = table("Targets", "allocator", "measure", "result", "target", "verdict", left=5)
        for target in targets:
            cells = (target[key] for key in ("allocator", "measure", "result", "target"))
            verdicts.add_row(*cells, "met" if target["met"] else "MISSED")
        yield verdicts


def _memory_cell(result: dict[str, Any], peak: int) -> str:
    sizes = (result["held_bytes"], result["smallest_card_bytes"])
    driver = "OOM" if result["tight_driver_ms"] is None else f"{result['tight_driver_ms']:,.0f}"
    return " / ".join(
        [*("OOM" if nbytes is None else f"{nbytes / peak:.3f}" for nbytes in sizes), f"{driver:>3}"]
    )
