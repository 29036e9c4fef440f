"""`binpool bench latency`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from binpool.alloc import format_size

from .. import console, launch

TARGET = 4.0


def command(
    rounds: Annotated[int, typer.Option(min=1, help="Trials of each case; the median is shown.")] = 5,
    as_json: console.JsonFlag = False,
) -> None:
    """Time an allocate and free through torch's C++ allocator interface, beside torch's own allocator.

    Each step frees a random live block and allocates another, of a size spread evenly over the doublings.
    Exits with 1 if a case is less than 4 times faster. Example: binpool bench latency --rounds 3
    """
    result = json.loads(launch.run_module(f"{__package__}._latency_worker", rounds, allocator="torch"))
    if as_json:
        console.show_json(result)
    else:
        title = f"Allocate and free: {result['device']}, torch {result['torch']}"
        table = console.table(
            title, "live blocks", "sizes", "torch, ns", "binpool, ns", "times faster", left=0
        )
        for row in result["rows"]:
            sizes = f"512 B to {format_size(row['largest_bytes'])}"
            times = (f"{row[name]:.0f}" for name in ("torch_ns", "binpool_ns"))
            table.add_row(f"{row['live_blocks']:,}", sizes, *times, f"{row['speedup']:.1f}")
        console.show(table)
    raise typer.Exit(any(row["speedup"] < TARGET for row in result["rows"]))
