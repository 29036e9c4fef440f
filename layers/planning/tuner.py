"""Choosing the plans of one problem."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from binpool import alloc

from .. import cudnn
from ..cudnn import CudnnError, Handle, Plan
from . import store, timing
from .budget import SMALL
from .problem import Flags, Problem
from .store import Ranking
from .trial import Trial, isolated, values_are_real

_BEST_RANKED = 10  # as many as torch's benchmark mode times
_MOST_COMPILED = 2
_probed: dict[tuple[str, torch.device], bool] = {}


@dataclass
class Choice:
    """`ladder` holds the plan to run, then slower ones with less workspace. torch's kernel comes last."""

    reason: str
    ladder: list[Plan] = field(default_factory=list)
    torch_seconds: float | None = None
    cramped: bool = False  # there was no room for scratch tensors; a later attempt may find some


@dataclass(frozen=True)
class Limits:
    workspace_bytes: int
    tuning_bytes: int  # scratch tensors and a workspace together
    torch_bytes: int | None  # the workspace that torch's kernel is allowed in use, and so in the trial


def choose(problem: Problem, flags: Flags, limits: Limits, same_flags: bool) -> Choice:
    """Choose for `problem`. `same_flags` says that torch's kernel would run under `flags` now."""
    timer = None if flags.deterministic else timing.timer()
    if problem.preference and timer is None:
        return Choice(problem.preference)
    try:
        with isolated(problem.device):
            handle = cudnn.current_handle(problem.device.index)
            assert handle is not None, "nothing is tuned during a capture"
            if flags.deterministic:
                return _first_deterministic(problem, flags, limits, handle)
            with alloc.cap(limits.tuning_bytes):
                return _fastest(problem, flags, limits, handle, timer, same_flags)
    except torch.OutOfMemoryError:
        return _cramped(problem, limits)
    except CudnnError as error:
        return Choice(f"cuDNN refuses it: {error}")


def _cramped(problem: Problem, limits: Limits) -> Choice:
    needed, room = alloc.format_size(problem.scratch_bytes), alloc.format_size(limits.tuning_bytes)
    return Choice(f"no room to tune: scratch tensors need about {needed} of {room}", cramped=True)


def _propose(problem: Problem, flags: Flags, handle: Handle) -> Iterable[Plan]:
    tensor_cores = flags.tf32 or problem.dtype != torch.float32
    return cudnn.propose(problem.graph(), handle, flags.deterministic, tensor_cores)


def _first_deterministic(problem: Problem, flags: Flags, limits: Limits, handle: Handle) -> Choice:
    """The choice depends on neither time nor free memory, so it goes unchecked where a check has no room."""
    reason = "deterministic mode: cuDNN's first such plan"
    # Compiling takes seconds for each new shape, and this mode cannot put that off.
    plans = [
        plan
        for plan in _propose(problem, flags, handle)
        if plan.workspace_bytes <= limits.workspace_bytes and not plan.compiled
    ]
    for plan in plans:
        try:
            plan.build(problem.graph(), handle)
            if problem.scratch_bytes + plan.workspace_bytes > limits.tuning_bytes:
                return Choice(reason, [plan], cramped=True)
            torch_bytes = min(limits.workspace_bytes, max(plan.workspace_bytes, SMALL))
            if _passes(problem, Trial(problem, flags, handle, torch_bytes), plan):
                return Choice(reason, [plan])
        except CudnnError:
            continue
        except torch.OutOfMemoryError:
            return Choice(reason, [plan], cramped=True)
    return Choice("deterministic mode: cuDNN has no precompiled plan within the budget")


def _fastest(
    problem: Problem,
    flags: Flags,
    limits: Limits,
    handle: Handle,
    timer: timing.Timer | None,
    same_flags: bool,
) -> Choice:
    if problem.scratch_bytes > limits.tuning_bytes:
        return _cramped(problem, limits)
    limit = min(limits.workspace_bytes, limits.tuning_bytes - problem.scratch_bytes)
    key = store.key(problem, flags, timed=timer is not None)
    saved = store.load(key)
    ranking = saved if saved and saved.serves(limit) else _shortlist(_propose(problem, flags, handle), limit)
    if not ranking.plans:
        return Choice("cuDNN has no plan" + " within the budget" * (ranking.excluded_bytes is not None))
    if not _probe_passes(problem, flags, handle):
        return Choice("cuDNN failed the probe of its running variance")

    trial = Trial(problem, flags, handle, limits.torch_bytes)
    if timer and ranking is not saved:
        _time(trial, ranking, timer, same_flags)
    # torch's time stands only for the kernel that it was measured on, which its workspace identifies.
    competes = ranking.torch_workspace_bytes == trial.torch_workspace_bytes <= limits.workspace_bytes
    torch_seconds = ranking.torch_seconds if competes else None
    before = [plan.serialized for plan in ranking.plans]
    ladder = _ladder(problem, trial, ranking, limit, torch_seconds or math.inf)
    if ranking is not saved or before != [plan.serialized for plan in ranking.plans]:
        store.save(key, ranking)

    if not ranking.plans:
        reason = "no cuDNN plan built and passed the check"
    elif timer:
        reason = f"fastest of {len(ranking.plans) + (torch_seconds is not None)} timed"
    else:
        reason = "cuDNN's ranking, with no timer"
    return Choice(reason + ", saved earlier" * (ranking is saved), ladder, torch_seconds)


def _shortlist(plans: Iterable[Plan], limit: int) -> Ranking:
    """The best-ranked plans that fit, then ever smaller ones to step down to."""
    ranking, compiled = Ranking([]), 0
    for plan in plans:
        if len(ranking.plans) >= _BEST_RANKED:
            least = min(kept.workspace_bytes for kept in ranking.plans)
            if least <= SMALL:
                break
            if 2 * plan.workspace_bytes > least:
                continue
        if plan.compiled and compiled == _MOST_COMPILED:
            continue
        if plan.workspace_bytes > limit:
            ranking.excluded_bytes = min(plan.workspace_bytes, ranking.excluded_bytes or plan.workspace_bytes)
        else:
            ranking.plans.append(plan)
            compiled += plan.compiled
    return ranking


def _time(trial: Trial, ranking: Ranking, timer: timing.Timer, with_torch: bool) -> None:
    best = math.inf
    for plan in ranking.plans:
        try:
            plan.seconds = timer(str(plan), trial.launcher(plan), best)
            best = min(best, plan.seconds)
        except CudnnError:  # some plans refuse only when they are built or launched
            continue
    timed = [plan for plan in ranking.plans if plan.seconds is not None]
    ranking.plans = sorted(timed, key=lambda plan: plan.seconds or 0.0)
    if with_torch:
        ranking.torch_seconds = timer("torch", trial.torch_launcher(), best)
        ranking.torch_workspace_bytes = trial.torch_workspace_bytes


def _ladder(problem: Problem, trial: Trial, ranking: Ranking, limit: int, torch_seconds: float) -> list[Plan]:
    """The checked plans that beat torch's, each with half the workspace of the one before at most."""
    ladder: list[Plan] = []
    for plan in list(ranking.plans):
        if (plan.seconds or 0.0) > torch_seconds or (ladder and ladder[-1].workspace_bytes <= SMALL):
            break
        if plan.workspace_bytes <= (ladder[-1].workspace_bytes // 2 if ladder else limit):
            if _passes(problem, trial, plan):
                ladder.append(plan)
            else:
                ranking.plans.remove(plan)
    return ladder


def _passes(problem: Problem, trial: Trial, plan: Plan) -> bool:
    try:
        fault = trial.fault(plan)
    except CudnnError:
        return False
    if fault:
        warnings.warn(f"binpool dropped {plan} for {problem.name}: {fault}.", RuntimeWarning, stacklevel=1)
    return not fault


def _probe_passes(problem: Problem, flags: Flags, handle: Handle) -> bool:
    probe = problem.probe()
    if probe is None or not values_are_real():
        return True
    if (probe.name, probe.device) not in _probed:
        limits = Limits(SMALL, probe.scratch_bytes + SMALL, None)
        _probed[probe.name, probe.device] = bool(_fastest(probe, flags, limits, handle, None, False).ladder)
    return _probed[probe.name, probe.device]
