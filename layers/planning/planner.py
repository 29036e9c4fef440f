"""The planner's three stages: the first pass, tuning when a pass ends, and ever after."""

from __future__ import annotations

import sys
import threading
import time
import warnings

import torch

from .. import cudnn
from ..cudnn import CudnnError, Executable, Plan
from ..cudnn.graphs import ALIGNMENT
from . import budget, fallback, passes, store, tuner
from .budget import SMALL, Budget, settings
from .entries import Entries, Entry
from .problem import Flags, Inputs, Outputs, Problem
from .sites import Site

_PASSES_TO_RECUR = 3  # a shape that is new after the first pass is tuned once it has been in this many
_QUIET_SECONDS = 3.0

entries = Entries()
lock = threading.RLock()
_budgets: dict[int, Budget] = {}  # by device, as the last pass ended
_met: set[tuple[Site, Entry]] = set()  # the untuned calls of the running pass
_pass_number = 0


def run(problem: Problem, site: Site, inputs: Inputs) -> Outputs:
    """Compute `problem` by the best means known so far."""
    # A dispatch mode cannot see cuDNN's work, so it gets torch's.
    if torch._C._len_torch_dispatch_stack() or not torch._C._get_cudnn_enabled():
        return problem.with_torch(inputs)
    device = problem.device
    if torch._C._cuda_getDevice() != device.index:
        with torch.cuda.device(device):
            return run(problem, site, inputs)
    aligned = True
    for tensor in inputs[: problem.addressed]:
        if tensor is not None:
            address = tensor.data_ptr()
            if not address or tensor.is_neg():  # its values are not at its address
                return problem.with_torch(inputs)
            aligned = aligned and not address % ALIGNMENT
    deterministic, tf32 = _numerical_flags(problem)
    entry = site.entries.get((problem.description, problem.pass_name, device, deterministic, tf32, aligned))
    if entry is None:
        with lock:
            entry = entries.find(site, problem, Flags(deterministic, tf32, aligned))
    entry.last_pass = _pass_number
    return _run_tuned(entry, inputs) if entry.tuned else _run_untuned(entry, site, inputs)


def _numerical_flags(problem: Problem) -> tuple[bool, bool]:
    deterministic = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return deterministic, problem.obeys_tf32 and torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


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
            return _run_tuned(entry, inputs)
    entry.level = max(entry.level, budget.live_and_peak(device)[0] + problem.output_bytes)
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
    same_flags = _numerical_flags(problem) == flags[:2]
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


def _run_tuned(entry: Entry, inputs: Inputs) -> Outputs:
    problem, fixed = entry.problem, entry.flags.deterministic
    for plan in entry.ladder:
        nbytes = plan.workspace_bytes
        if nbytes > SMALL and not fixed and nbytes > _room_under_peak(problem):
            continue  # for this call only: the peak may yet rise by itself
        try:
            executable = _executable(plan, problem)
            if executable is None:
                break
            outputs = problem.allocate()
            try:
                workspace = torch.empty(nbytes, dtype=torch.uint8, device=problem.device) if nbytes else None
            except torch.OutOfMemoryError:
                if fixed:
                    raise
                del outputs
                _step_down(entry, plan, "its workspace no longer fitted")
                continue
            problem.launch(executable, workspace, inputs, outputs)
            return outputs
        except CudnnError as error:
            outputs, workspace = (), None
            warnings.warn(
                f"binpool dropped {plan} for {problem.name}: {error}.", RuntimeWarning, stacklevel=1
            )
            _step_down(entry, plan, str(error))
    allowed = entry.torch_allowed
    if allowed is not None and allowed > SMALL and not fixed:
        allowed = max(SMALL, min(allowed, _room_under_peak(problem)))
    return fallback.run_unmeasured(problem, inputs, allowed)


def _room_under_peak(problem: Problem) -> int:
    if settings.workspace != "peak":
        return sys.maxsize
    return budget.under_peak(problem.device.index) - problem.output_bytes


def _executable(plan: Plan, problem: Problem) -> Executable | None:
    """`plan` as built for this thread. None if it is not, and a graph capture forbids building it."""
    handle = cudnn.current_handle(problem.device.index)
    if handle is None:
        return None
    executable = plan.executables.get(handle)
    if executable is None and not torch.cuda.is_current_stream_capturing():
        return plan.build(problem.graph(), handle)
    return executable


def _step_down(entry: Entry, plan: Plan, cause: str) -> None:
    entry.ladder = [other for other in entry.ladder if other is not plan]
    entry.reason = f"stepped down from {plan}: {cause}"
