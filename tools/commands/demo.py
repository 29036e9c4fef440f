"""`binpool demo`."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer
from rich.table import Table

from binpool.alloc import format_size

from .. import console, launch


def command(
    allocator: Annotated[
        launch.Allocator, typer.Option(help="cub is binpool with CUB's rule; the others are torch's own.")
    ] = launch.Allocator.binpool,
    steps: Annotated[int, typer.Option(min=1, help="Training steps.")] = 20,
    compute: Annotated[
        bool, typer.Option("--compute", help="Simulate with real values, on small images.")
    ] = False,
    as_json: console.JsonFlag = False,
) -> None:
    """Train ResNet-18 on generated data, then show each layer's plan and the allocator's table.

    It uses the GPU if there is one, else a simulated H100. Example: binpool demo --allocator cub
    """
    simulate = True if compute else None
    printed = launch.run_module(
        "binpool.tools.demo", steps, allocator=allocator.value, simulate=simulate, compute=compute
    )
    result = json.loads(printed.splitlines()[-1])
    if as_json:
        return console.show_json(result)
    if losses := result["losses"]:
        outcome = f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}."
    else:
        outcome = "This was a dry run: memory and plans are real, values are not. --compute gives real ones."
    console.show(
        _plan_table(result["plans"]),
        result["summary"],
        f"\nTrained {result['model']} for {steps} steps on {result['device']}.\n{outcome}",
        "Next, your own script: binpool run --convert --stats stats.json train.py",
    )


def _plan_table(plans: list[dict[str, Any]]) -> Table:
    table = console.table("Plans", "layer", "pass", "first pass", "chosen", "workspace", "time", left=4)
    for plan in plans:
        table.add_row(
            plan["layer"],
            plan["pass_name"],
            f"{plan['first_kernel']}, {format_size(plan['first_workspace_bytes'])}",
            plan["plan"].partition(" (")[0],  # without its knobs
            format_size(plan["workspace_bytes"]),
            "-" if plan["seconds"] is None else f"{plan['seconds'] * 1e3:.3f} ms",
        )
    return table
