"""One call of a plan or of torch's kernel, and how the next such call may repeat it."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch

from .. import cudnn, native
from ..cudnn import Plan
from . import budget, fallback
from .problem import Inputs, Outputs, Problem


class Call(NamedTuple):
    outputs: Outputs
    workspace_bytes: int
    shortcut: Any = None  # computes the next such call from its inputs, or returns an integer if it cannot
    direct: bool = False  # torch unaided would do just the same

    def once(self) -> Call:
        return Call(self.outputs, self.workspace_bytes)

    def under_peak(self, problem: Problem) -> Call:
        """With a shortcut that gives up whenever the workspace would raise the peak."""

        def guarded(inputs: Inputs) -> Any:
            return shortcut(inputs) if needed <= room_under_peak(problem) else native.NO_WORKSPACE

        shortcut, needed = self.shortcut, self.workspace_bytes
        return Call(self.outputs, needed, guarded)


class NoWorkspaceError(Exception):
    """The allocator has no room for a plan's workspace."""


def room_under_peak(problem: Problem) -> int:
    return budget.under_peak(problem.device.index) - problem.output_bytes


def of_plan(plan: Plan, problem: Problem, inputs: Inputs) -> Call | None:
    """None if `plan` is not built for this thread, and a graph capture forbids building it."""
    handle = cudnn.current_handle(problem.device.index)
    if handle is None or (handle not in plan.launches and torch.cuda.is_current_stream_capturing()):
        return None
    launch = problem.around(plan.launches.get(handle) or plan.build(problem.graph(), handle))
    outputs = launch(inputs)
    if outputs == native.NO_WORKSPACE:
        raise NoWorkspaceError
    if isinstance(outputs, int):
        cudnn.check(outputs, "a launch")
    return Call(outputs, plan.workspace_bytes, launch)


def of_torch(problem: Problem, inputs: Inputs, allowed: int | None, keeps_cap: bool) -> Call:
    """Without `keeps_cap`, only this call is held to `allowed` bytes of workspace."""
    outputs, used = fallback.run(problem, inputs, allowed)
    if not problem.obeys_cap:
        return Call(outputs, used, problem.with_torch, direct=True)
    cap = allowed if keeps_cap else None
    direct = cap is None and not torch._C._get_cudnn_benchmark()
    return Call(outputs, used, partial(fallback.run_unmeasured, problem, allowed=cap), direct)
