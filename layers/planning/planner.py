"""The planner's three stages: the first pass, tuning when a pass ends, and ever after."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from typing import Any

import torch

from binpool import alloc

from .. import native
from ..cudnn import CudnnError, Plan
from . import budget, calls, passes, routes, store, tuner
from .budget import SMALL, Allowance, Budget, settings
from .calls import Call, NoWorkspaceError
from .entries import Entries, Entry
from .problem import Flags, Inputs, Outputs, Problem
from .routes import Route
from .sites import Site

# A shape that is new after the first pass is tuned when it is likely to repay that: once it has been in three
# passes out of ten, or else after so many calls that tuning's own launches are few beside them.
_PASSES_TO_RECUR, _PASSES_OUT_OF = 3, 10
_CALLS_TO_REPAY = 256
_CALLS_TO_RETRY = 64  # when tuning has had its share of the run
_CROWDED = 2048  # problems; past so many, a new shape is not even watched until it has had its calls
_QUIET_SECONDS = 3.0

entries = Entries()
lock = threading.RLock()
_budgets: dict[int, Budget] = {}  # by device, as the last pass ended
_met: set[tuple[Site, Entry]] = set()  # the calls of the running pass that may need tuning
_pass_number = 0
_allowance = Allowance()


def run(problem: Problem, route: Route, inputs: Inputs) -> Outputs:
    """Compute `problem` by the best means known so far."""
    key = problem, native.state(inputs), problem.obeys_tf32 and uses_tf32()
    shortcut = route.shortcuts.get(key)
    if shortcut is not None:
        outputs = shortcut(inputs)
        if type(outputs) is not int:  # a launch that failed changed nothing, and stage 3 meets it again
            return outputs
    _, state, tf32 = key
    if state & native.FOR_TORCH:
        return problem.with_torch(inputs)
    if state & native.OTHER_DEVICE:
        with torch.cuda.device(problem.device):
            return run(problem, route, inputs)
    flags = Flags(bool(state & native.DETERMINISTIC), tf32, bool(state & native.ALIGNED))
    with lock:
        entry = entries.find(route.site, problem, flags, _pass_number)
    if not entry.tuned and not entry.rest:
        return _run_untuned(entry, route.site, inputs)
    call = _run_settled(entry, route.site, inputs)
    if not torch.cuda.is_current_stream_capturing():  # a capture may have had to make do
        route.learn(problem, entry, key, call)
    return call.outputs


def overlook(site: Site, key: Any) -> Route | None:
    """For a new kind of call among very many, a route straight to torch. None if it is to be planned."""
    if len(entries) < _CROWDED or not site.finished or not routes.is_new(site, key):
        return None
    if settings.workspace != "free" or is_deterministic() or torch._C._get_cudnn_benchmark():
        return None
    return Route(site, key, [], _CALLS_TO_REPAY)


def is_deterministic() -> bool:
    return torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()


def uses_tf32() -> bool:
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


# Stage 1: torch's usual kernel where that is within the budget, and else a stopgap.


def _run_untuned(entry: Entry, site: Site, inputs: Inputs) -> Outputs:
    problem, device = entry.problem, entry.problem.device.index
    if torch.cuda.is_current_stream_capturing():
        return _run_unplanned(entry, site, inputs, entry.allowed_bytes).outputs
    _watch(site, entry)
    if entry.flags.deterministic:  # the first call must give the same bits as every later one
        with lock:
            _tune(entry, Budget.take(device) if entry.early or _allowance.has_time() else None)
        outputs = _run_settled(entry, site, inputs).outputs
    else:
        entry.level = max(entry.level, native.usage(device)[0] + problem.output_bytes)
        if settings.workspace == "peak":
            allowed = calls.room_under_peak(problem)
        else:
            allowed = (_budgets.get(device) or Budget.take(device)).workspace_bytes(entry.level)
        entry.allowed_bytes = max(SMALL, allowed)
        outputs = _run_unplanned(entry, site, inputs, entry.allowed_bytes).outputs
    if entry.first_workspace_bytes is None:
        plan = next(iter(entry.ladder), entry.stopgap)
        entry.first_kernel = str(plan or "torch")
        entry.first_workspace_bytes = plan.workspace_bytes if plan else entry.torch_workspace_bytes
    return outputs


def _watch(site: Site, entry: Entry) -> None:
    with lock:
        _met.add((site, entry))
        passes.at_end(_end_pass)


def _run_unplanned(entry: Entry, site: Site, inputs: Inputs, allowed: int | None) -> Call:
    """Run torch's kernel, or a stopgap, in `allowed` bytes of workspace."""
    problem, stopgaps = entry.problem, entry.stopgaps
    known = set(stopgaps.plans)
    while allowed is not None and (plan := stopgaps.pick(allowed)):
        if entry.tuned and plan not in known:  # it is yet to be checked
            entry.provisional = True
            _watch(site, entry)
        try:
            if call := calls.of_plan(plan, problem, inputs):
                entry.stopgap = plan
                return call
            allowed = None  # a capture forbids building it, which is no reason to refuse torch
        except CudnnError as error:
            _drop(entry, plan, error)
        except NoWorkspaceError:
            allowed = plan.workspace_bytes // 2
    unbounded = allowed is None or settings.workspace == "free" or stopgaps.torch_fits(allowed)
    call = calls.of_torch(problem, inputs, allowed, keeps_cap=not unbounded)
    entry.stopgap, entry.torch_workspace_bytes = None, call.workspace_bytes
    return call


# Stage 2: when the pass ends, its peak is known and its activations are gone.


def _end_pass() -> None:
    global _pass_number
    with lock:
        for site, entry in _met:
            site.finished.add(entry.problem.pass_name)
        seen = {entry for _, entry in _met}
        _met.clear()
        _pass_number += 1
        _take_budgets(seen)
        due = []
        for entry in seen:
            entry.passes_seen += 1
            if _is_due(entry):
                due.append(entry)
            elif not entry.tuned:
                entry.reason = "a new shape: tuned if it recurs often"
                if entry.passes_seen >= _PASSES_TO_RECUR:
                    _rest(entry, _CALLS_TO_REPAY)
        _tune_all(due, settings.tuning_seconds, asked=False)


def _is_due(entry: Entry) -> bool:
    if entry.tuned:
        return entry.provisional
    frequent = entry.passes_seen >= _PASSES_TO_RECUR and _pass_number - entry.first_pass <= _PASSES_OUT_OF
    return entry.early or frequent or entry.lasting or _is_foregone(entry)


def _is_foregone(entry: Entry) -> bool:
    """Whether torch's kernel is the choice, with no trial."""
    return entry.refusal is not None or entry.problem.on_request


def _rest(entry: Entry, length: int) -> None:
    entry.rest = length
    entry.allowed_bytes = max(SMALL, _budgets[entry.problem.device.index].workspace_bytes(entry.level))


def tune_now() -> None:
    with lock:
        used = {entry for site in entries.sites for entry in site.entries.values()}
        due = {entry for entry in used if not entry.tuned or entry.provisional}
        _take_budgets(due)
        _tune_all(list(due), float("inf"), asked=True)
        entries.drop_routes()


def _take_budgets(of: set[Entry]) -> None:
    _budgets.update({device: Budget.take(device) for device in {entry.problem.device.index for entry in of}})


def _tune_all(due: list[Entry], seconds: float, asked: bool) -> None:
    # Convolutions gain most and compile least, so they come first, and the largest first among them.
    due.sort(key=lambda entry: (entry.problem.frugal, -entry.problem.scratch_bytes, entry.problem.name))
    started = shown = time.monotonic()
    tried = False
    for done, entry in enumerate(due):
        now = time.monotonic()
        if asked or not _is_foregone(entry):
            if not (asked or entry.early or _allowance.has_time()):
                if not entry.tuned:
                    entry.reason = "tuning has had its share of the run: tuned later"
                    _rest(entry, _CALLS_TO_RETRY)
                continue
            if tried and now - started >= seconds:
                entry.reason = "this pass's tuning time ran out: tuned after a later one"
                continue
            tried = True
        if now - shown >= _QUIET_SECONDS:
            shown = now
            print(f"binpool: tuned {done} of {len(due)} problems in {now - started:.0f} s", file=sys.stderr)
        if entry.tuned:  # its routes hold the earlier choice
            entries.drop_routes()
        _tune(entry, _budgets[entry.problem.device.index], asked)
    if tried:
        store.prune()


def _tune(entry: Entry, memory: Budget | None, asked: bool = False) -> None:
    """With no `memory`, which only deterministic mode allows, the plan is chosen and not checked."""
    problem, flags, started = entry.problem, entry.flags, time.monotonic()
    if flags.deterministic or memory is None:
        entry.budget_bytes = budget.deterministic_bytes(problem.device.index)
    else:
        entry.budget_bytes = memory.workspace_bytes(entry.level)
    room = memory.tuning_bytes(problem.frugal and not asked) if memory else 0
    now = Flags(is_deterministic(), problem.obeys_tf32 and uses_tf32(), flags.aligned)
    request = tuner.Request(problem, flags, now, entry.budget_bytes, room, entry.stopgaps, asked)
    try:
        choice = tuner.Choice(entry.refusal) if entry.refusal else tuner.choose(request)
    except RuntimeError as error:  # tuning is never a reason for a job to fail
        warnings.warn(f"binpool could not tune {problem.name}: {error}", RuntimeWarning, stacklevel=1)
        choice = tuner.Choice(f"tuning failed: {str(error).splitlines()[0]}")
    entry.ladder, entry.reason, entry.torch_seconds = choice.ladder, choice.reason, choice.torch_seconds
    entry.torch_workspace_bytes = choice.torch_workspace_bytes or entry.torch_workspace_bytes
    entry.allowed_bytes = max(SMALL, entry.budget_bytes)
    if entry.stopgaps.torch_fits(entry.allowed_bytes) or entry.stopgap not in entry.stopgaps.plans:
        entry.stopgap = None
    entry.provisional, entry.tuned, entry.rest = choice.provisional, True, 0
    _allowance.spend(time.monotonic() - started, charged=not (asked or entry.early))


def forget() -> None:
    """Go back to the first pass."""
    global _allowance
    with lock:
        entries.clear()
        _budgets.clear()
        _met.clear()
        _allowance = Allowance()


# Stage 3: borrow the workspace for each call, and step down when it no longer fits.


def _run_settled(entry: Entry, site: Site, inputs: Inputs) -> Call:
    """Run an entry that is tuned or resting."""
    if settings.workspace != "peak" or entry.flags.deterministic:
        return _run_best(entry, site, inputs, sys.maxsize)
    problem = entry.problem
    room = max(SMALL, calls.room_under_peak(problem))
    call = _run_best(entry, site, inputs, room)
    if not entry.ladder and not problem.obeys_cap:
        return call
    if entry.wanted_bytes > room:
        return call.once()  # the peak may yet rise by itself
    return call.under_peak(problem) if call.shortcut and call.workspace_bytes > SMALL else call


def _run_best(entry: Entry, site: Site, inputs: Inputs, room: int) -> Call:
    problem = entry.problem
    for plan in [plan for plan in entry.ladder if plan.workspace_bytes <= room]:
        try:
            return calls.of_plan(plan, problem, inputs) or _run_unplanned(entry, site, inputs, None).once()
        except CudnnError as error:
            _drop(entry, plan, error)
        except NoWorkspaceError:
            if entry.flags.deterministic:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. {problem.name} needs {alloc.format_size(plan.workspace_bytes)} of "
                    "workspace, and deterministic mode never changes plan. Lower it with "
                    "layers.configure(workspace=...)."
                ) from None
            entry.allowed_bytes = max(SMALL, plan.workspace_bytes // 2)
            _step_down(entry, plan, "its workspace no longer fitted")
    return _run_unplanned(entry, site, inputs, min(entry.allowed_bytes or SMALL, room))


def _drop(entry: Entry, plan: Plan, error: CudnnError) -> None:
    warnings.warn(f"binpool dropped {plan} for {entry.problem.name}: {error}.", RuntimeWarning, stacklevel=1)
    entry.stopgaps.bar(plan)
    _step_down(entry, plan, str(error))


def _step_down(entry: Entry, plan: Plan, cause: str) -> None:
    with lock:
        entry.ladder = [other for other in entry.ladder if other is not plan]
        entry.reason = f"stepped down from {plan}: {cause}"
        entries.drop_routes()
