"""`binpool demo`."""

from __future__ import annotations

from typing import Annotated

import typer

from binpool.alloc.plan_table import plan_table

from .. import console
from ..processes.allocators import Allocator
from ..processes.launch import call_in_child


def command(
    allocator: Annotated[
        Allocator, typer.Option(help="cub is binpool with CUB's rule; the others are torch's own.")
    ] = Allocator.binpool,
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
    result = call_in_child(
        "binpool.tools.demo:train", steps, allocator=allocator, simulate=simulate, compute=compute
    )
    if as_json:
        return console.show_json(console.envelope("demo", result))
    if losses := result["losses"]:
        outcome = f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}."
    else:
        outcome = "This was a dry run: memory and plans are real, values are not. --compute gives real ones."
    console.show(
        plan_table(result["plans"]) + "\n",
        result["summary"],
        f"\nTrained {result['model']} for {steps} steps on {result['device']}.\n{outcome}",
        "Next, your own script: binpool run --convert --stats stats.json train.py",
    )
