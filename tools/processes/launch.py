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
from typing import Any

from binpool.alloc import SetupError

from .. import sim, startup
from .allocators import Allocator

_VARIABLE = "BINPOOL_RUN"


@dataclass(frozen=True)
class Launch:
    """What each process does when it imports torch."""

    allocator: Allocator = Allocator.binpool
    convert: bool = False
    stats: str | None = None
    trace: str | None = None
    root: int = 0  # the process whose files take the names above unchanged

    @staticmethod
    def inherited() -> Launch:
        fields = json.loads(os.environ[_VARIABLE])
        return Launch(Allocator(fields.pop("allocator")), **fields)

    def environment(self, simulator: Mapping[str, str] | None = None) -> dict[str, str]:
        """The whole environment of such a process; `simulator` is from `sim.environment`."""
        return {
            **os.environ,
            **startup.hook(startup.RUN_HOOK, f"{__package__}.session"),
            **(simulator or {}),
            **self.allocator.variables(),
            _VARIABLE: json.dumps(asdict(self)),
        }


def run_module(
    module: str,
    *arguments: object,
    allocator: str = "binpool",
    simulate: bool | None = None,
    card: str = "h100",
    memory: int | str | None = None,
    devices: int = 1,
    compute: bool = False,
) -> str:
    """Run `python -m module` in a child with the allocator in place, and return what it printed.

    It runs on the GPU if there is one, unless `simulate` says otherwise; `card`, `memory`, `devices` and
    `compute` describe the simulator. The child's stderr is ours, so it can show progress.
    """
    simulated = not sim.gpu_count() if simulate is None else simulate
    simulator = sim.environment(card, memory, devices, compute) if simulated else None
    environment = Launch(Allocator(allocator)).environment(simulator)
    command = [sys.executable, "-m", module, *map(str, arguments)]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        raise SetupError(f"{module} ended with status {child.returncode}. Its messages are above.")
    return child.stdout


def call_in_child(target: str, *arguments: object, **choices: Any) -> Any:
    """Call `module:function` in a child, as `run_module` starts one. Arguments and result go as JSON."""
    return json.loads(run_module(f"{__package__}", target, json.dumps(arguments), **choices).splitlines()[-1])


def device_label() -> str:
    """What to call the figures that this process measures: `GPU (NVIDIA ...)` or `simulated (h100)`."""
    import torch

    name = torch.cuda.get_device_name()
    if not sim.active():
        return f"GPU ({name})"
    key = next(key for key, card in sim.CARDS.items() if name == f"{card.name} (simulated)")
    return f"simulated ({key})"
