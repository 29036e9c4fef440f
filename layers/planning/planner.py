"""The planner's three stages: the first pass, tuning when a pass ends, and ever after."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from functools import partial
from typing import Any

import torch

from binpool import alloc

from .. import cudnn, native
from ..cudnn import CudnnError, Plan
from . import budget, fallback, passes, store, tuner
from .budget import SMALL, Budget, settings
from .entries import Entries, Entry
from .problem import Flags, Inputs, Outputs, Problem
from .sites import Site

_PASSES_TO_RECUR = 3  # a shape that is new after the first pass is tuned once it has been in this many
_QUIET_SECONDS = 3.0
_MOST_SHORTCUTS = 256  # for one layer; each new thread makes its own

entries = Entries()
lock = threading.RLock()
_budgets: dict[int, Budget] = {}  # by device, as the last pass ended
_met: set[tuple[Site, Entry]] = set()  # the untuned calls of the running pass
_pass_number = 0


def run(problem: Problem, site: Site, inputs: Inputs) -> Outputs:
    """Compute `problem` by the best means known so far."""
    key = problem, native.state(inputs), problem.obeys_tf32 and _tf32()
    shortcut = site.shortcuts.get(key)
    if shortcut is not None:
        outputs = shortcut(inputs)
        if type(outputs) is not int:  # a launch that failed changed nothing, and stage 3 meets it again
            return outputs
    _, state, tf32 = key
    if state & native.FOR_TORCH:
        return problem.with_torch(inputs)
    if state & native.OTHER_DEVICE:
        with torch.cuda.device(problem.device):
            return run(problem, site, inputs)
    with lock:
        entry = entries.find(
            site, problem, Flags(bool(state & native.DETERMINISTIC), tf32, bool(state & native.ALIGNED))
        )
        entry.last_pass = _pass_number
    if not entry.tuned:
        return _run_untuned(entry, site, inputs)
    outputs, shortcut = _run_tuned(entry, inputs)
    if shortcut is not None:
        if len(site.shortcuts) >= _MOST_SHORTCUTS:
            site.shortcuts = {}
        site.shortcuts[key] = shortcut
    return outputs


def _tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


# Stage 1: torch's kernel under a cap.


def _run_untuned(entry: Entry, site: Site, inputs: Inputs) -> Outputs:
    problem, device = entry.problem, entry.problem.device.index
    if torch.cuda.is_current_stream_capturing():
        return fallback.run_unmeasured(problem, inputs, entry.torch_allowed)
    with lock:
        _met.add((site, entry))
        passes.at_end(_end_pass)
        if entry.flags.deterministic:  # the first call must give the same bits as every later one
            _tune(entry, Budget.take(device))
            entry.first_kernel = str(entry.ladder[0]) if entry.ladder else "torch"
            entry.first_workspace_bytes = entry.ladder[0].workspace_bytes if entry.ladder else 0
            return _run_tuned(entry, inputs)[0]
    entry.level = max(entry.level, native.usage(device)[0] + problem.output_bytes)
    allowed = SMALL
    # torch remembers the kernel that a cap left it with. Where nothing will replace it, spare it the cap.
    if not entry.early or entry.refusal:
        allowed = max(SMALL, (_budgets.get(device) or Budget.take(device)).workspace_bytes(entry.level))
    outputs, used = fallback.run(problem, inputs, allowed)
    entry.torch_allowed, entry.torch_workspace_bytes = allowed if used <= allowed else None, used
    if entry.first_workspace_bytes is None:
        entry.first_workspace_bytes = used
    return outputs


# Stage 2: when the pass ends, its peak is known and its activations are gone.


def _end_pass() -> None:
    global _pass_number
    with lock:
        met = list(_met)
        _met.clear()
        _pass_number += 1
        for site, entry in met:
            site.finished.add(entry.problem.pass_name)
        seen = {entry for _, entry in met}
        for entry in seen:
            entry.passes_seen += 1
            if not entry.tuned and not entry.early:
                entry.reason = "a new shape: tuned if it recurs"
        due = [entry for entry in seen if _is_due(entry)]
        _tune_all(due, {entry.problem.device.index for entry in seen}, settings.tuning_seconds, asked=False)


def _is_due(entry: Entry) -> bool:
    if entry.tuned:
        return entry.cramped  # a deterministic plan that had no room for its check
    return entry.early or entry.refusal is not None or entry.passes_seen >= _PASSES_TO_RECUR


def tune_now() -> None:
    with lock:
        used = {entry for site in entries.sites for entry in site.entries.values()}
        due = [entry for entry in used if not entry.tuned or entry.cramped]
        _tune_all(due, {entry.problem.device.index for entry in due}, float("inf"), asked=True)


def _tune_all(due: list[Entry], devices: set[int], seconds: float, asked: bool) -> None:
    entries.drop_shortcuts()  # the next call through each also tells which entries are still in use
    _budgets.update({device: Budget.take(device) for device in devices})
    # Convolutions gain most and compile least, so they come first, and the largest first among them.
    due.sort(key=lambda entry: (entry.problem.frugal, -entry.problem.scratch_bytes, entry.problem.name))
    started = shown = time.monotonic()
    for done, entry in enumerate(due):
        now = time.monotonic()
        if done and now - started >= seconds:
            entry.reason = "this pass's tuning time ran out: tuned after a later one"
            continue
        if now - shown >= _QUIET_SECONDS:
            shown = now
            print(f"binpool: tuned {done} of {len(due)} problems in {now - started:.0f} s", file=sys.stderr)
        _tune(entry, _budgets[entry.problem.device.index], asked)
    if due:
        store.prune()


def _tune(entry: Entry, memory: Budget, asked: bool = False) -> None:
    problem, flags = entry.problem, entry.flags
    if flags.deterministic:
        entry.budget_bytes = budget.deterministic_bytes()
        entry.torch_allowed = max(SMALL, entry.budget_bytes)
    else:
        entry.budget_bytes = memory.workspace_bytes(entry.level)
    room = memory.tuning_bytes(problem.frugal and not asked)
    limits = tuner.Limits(entry.budget_bytes, room, entry.torch_allowed)
    deterministic = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    same_flags = (deterministic, problem.obeys_tf32 and _tf32()) == flags[:2]
    try:
        choice = (
            tuner.Choice(entry.refusal) if entry.refusal else tuner.choose(problem, flags, limits, same_flags)
        )
    except RuntimeError as error:  # tuning is never a reason for a job to fail
        warnings.warn(f"binpool could not tune {problem.name}: {error}", RuntimeWarning, stacklevel=1)
        choice = tuner.Choice(f"tuning failed: {str(error).splitlines()[0]}")
    entry.ladder, entry.reason, entry.torch_seconds = choice.ladder, choice.reason, choice.torch_seconds
    entry.cramped, entry.tuned = choice.cramped, True


def forget() -> None:
    """Go back to the first pass."""
    with lock:
        entries.clear()
        _budgets.clear()
        _met.clear()


# Stage 3: borrow the workspace for each call, and step down when it no longer fits.


def _run_tuned(entry: Entry, inputs: Inputs) -> tuple[Outputs, Any]:
    """Return the outputs, and the call that gave them if later ones can skip straight to it."""
    problem = entry.problem
    guards_peak = settings.workspace == "peak" and not entry.flags.deterministic
    repeatable = True
    for plan in entry.ladder:
        guarded = guards_peak and plan.workspace_bytes > SMALL
        if guarded and plan.workspace_bytes > _room_under_peak(problem):
            repeatable = False
            continue  # for this call only: the peak may yet rise by itself
        try:
            launch = _launch_of(plan, problem)
            if launch is None:
                repeatable = False
                break
            outputs = launch(inputs)
            if not isinstance(outputs, int):
                shortcut = partial(_launch_under_peak, problem, plan, launch) if guarded else launch
                return outputs, shortcut if repeatable else None
            if outputs != native.NO_WORKSPACE:
                cudnn.check(outputs, "a launch")
        except CudnnError as error:
            warnings.warn(
                f"binpool dropped {plan} for {problem.name}: {error}.", RuntimeWarning, stacklevel=1
            )
            _step_down(entry, plan, str(error))
        else:
            if entry.flags.deterministic:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. {problem.name} needs {alloc.format_size(plan.workspace_bytes)} of "
                    "workspace, and deterministic mode never changes plan. Lower it with "
                    "layers.configure(workspace=...)."
                )
            _step_down(entry, plan, "its workspace no longer fitted")
    allowed = entry.torch_allowed
    if guards_peak and allowed is not None and allowed > SMALL:
        repeatable = False
        allowed = max(SMALL, min(allowed, _room_under_peak(problem)))
    kernel = (
        partial(fallback.run_unmeasured, problem, allowed=allowed)
        if problem.obeys_cap
        else problem.with_torch
    )
    return kernel(inputs), kernel if repeatable else None


def _room_under_peak(problem: Problem) -> int:
    return budget.under_peak(problem.device.index) - problem.output_bytes


def _launch_under_peak(problem: Problem, plan: Plan, launch: native.Launch, inputs: Inputs) -> Any:
    return launch(inputs) if plan.workspace_bytes <= _room_under_peak(problem) else native.NO_WORKSPACE


def _launch_of(plan: Plan, problem: Problem) -> native.Launch | None:
    """`plan` as built for this thread. None if it is not, and a graph capture forbids building it."""
    handle = cudnn.current_handle(problem.device.index)
    if handle is None or (handle not in plan.launches and torch.cuda.is_current_stream_capturing()):
        return None
    return problem.around(plan.launches.get(handle) or plan.build(problem.graph(), handle))


def _step_down(entry: Entry, plan: Plan, cause: str) -> None:
    with lock:
        entry.ladder = [other for other in entry.ladder if other is not plan]
        entry.reason = f"stepped down from {plan}: {cause}"
        entries.drop_shortcuts()
