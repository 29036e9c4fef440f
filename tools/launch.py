"""Starts Python on a chosen device and allocator. The choice travels in the environment, so it reaches
every descendant; `session` acts on it there. Imports no torch.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import Enum

from binpool.alloc import SetupError

from . import sim, startup

_VARIABLE = "BINPOOL_RUN"


class Allocator(str, Enum):
    binpool = "binpool"
    cub = "cub"
    torch = "torch"
    expandable = "expandable"


@dataclass(frozen=True)
class Launch:
    """What each process does when it imports torch."""

    allocator: str = "binpool"
    convert: bool = False
    stats: str | None = None
    trace: str | None = None
    root: int = 0  # the process whose files take the names above unchanged

    @staticmethod
    def inherited() -> Launch | None:
        text = os.environ.get(_VARIABLE)
        return Launch(**json.loads(text)) if text else None

    def environment(self, simulator: Mapping[str, str] | None = None) -> dict[str, str]:
        """The whole environment of such a process; `simulator` is from `sim.environment`."""
        variables = {
            **os.environ,
            **startup.hook(startup.RUN_HOOK, f"{__package__}.session"),
            **(simulator or {}),
        }
        variables[_VARIABLE] = json.dumps(asdict(self))
        if Allocator(self.allocator) is Allocator.expandable:
            names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
            name = next((name for name in names if variables.get(name)), names[0])
            variables[name] = ",".join(filter(None, [variables.get(name), "expandable_segments:True"]))
        return variables


def run_module(
    module: str,
    *arguments: object,
    allocator: str = "binpool",
    simulate: bool | None = None,
    card: str = "h100",
    memory: int | str | None = None,
    devices: int = 1,
    compute: bool = False,
    variables: Mapping[str, str] | None = None,
) -> str:
    """Run `python -m module` in a child with the allocator in place, and return what it printed.

    It runs on the GPU if there is one, unless `simulate` says otherwise; `card`, `memory`, `devices` and
    `compute` describe the simulator. The child's stderr is ours, so it can show progress.
    """
    simulated = not sim.gpu_count() if simulate is None else simulate
    simulator = sim.environment(card, memory, devices, compute) if simulated else None
    environment = {**Launch(allocator).environment(simulator), **(variables or {})}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        raise SetupError(f"{module} ended with status {child.returncode}. Its messages are above.")
    return child.stdout


def device_label() -> str:
    """What to call the figures that this process measures: `GPU (NVIDIA ...)` or `simulated (h100)`."""
    import torch

    name = torch.cuda.get_device_name()
    if not sim.active():
        return f"GPU ({name})"
    key = next(key for key, card in sim.CARDS.items() if name == f"{card.name} (simulated)")
    return f"simulated ({key})"
