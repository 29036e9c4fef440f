"""Running plans on scratch tensors, to time them and to check their numbers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .. import cudnn, native
from ..cudnn import Handle, Plan
from . import fallback
from .problem import Flags, Inputs, Outputs, Problem

# An error is the largest difference in a sample, over the sample's root mean square.
_FLOORS = {torch.float64: 1e-10, torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_TF32_FLOOR = 5e-3
_TIMES_TORCH = 4
_NORM_TOLERANCE = 0.05


def values_are_real() -> bool:
    return not os.environ.get("BINPOOL_SIMULATE") or os.environ.get("BINPOOL_COMPUTE") == "1"


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Hide tuning from the modes, autocast and autograd of the code that it interrupts."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        torch.cuda.device(device),
    ):
        yield


class Trial:
    """Scratch inputs of one problem, and how well torch's kernel does on them.

    Holds `problem.scratch_bytes` and one workspace at most.
    """

    def __init__(self, problem: Problem, flags: Flags, handle: Handle, torch_allowed: int | None) -> None:
        self._problem, self._flags, self._handle, self._torch_allowed = problem, flags, handle, torch_allowed
        self._graph = problem.graph()
        self._inputs = problem.scratch(torch.Generator(problem.device).manual_seed(0))
        self._exact = problem.exact(self._inputs) if values_are_real() else None
        inputs = problem.fresh(self._inputs)
        outputs, self.torch_workspace_bytes = fallback.run(problem, inputs, torch_allowed)
        if self._exact is not None:
            self._torch_errors = [error for error, _ in self._errors(inputs, outputs)]
            self._torch_norm = _norm(outputs[0])

    def torch_launcher(self) -> Callable[[], object]:
        inputs = self._problem.fresh(self._inputs)
        return lambda: fallback.run_unmeasured(self._problem, inputs, self._torch_allowed)

    def launcher(self, plan: Plan) -> Callable[[], object]:
        inputs, outputs = self._problem.fresh(self._inputs), self._allocate()
        return self._bind(plan, inputs, outputs)

    def fault(self, plan: Plan) -> str | None:
        """Run `plan` and say what is wrong with its results. Marks it checked if nothing is."""
        inputs, outputs = self._problem.fresh(self._inputs), self._allocate()
        for output in outputs:
            output.fill_(torch.nan if output.is_floating_point() else 0b01010101)
        self._bind(plan, inputs, outputs)()
        if self._exact is None:
            return None
        for (error, floor), torch_error in zip(
            self._errors(inputs, outputs), self._torch_errors, strict=True
        ):
            allowed = max(floor, _TIMES_TORCH * torch_error)
            if not error <= allowed:
                return f"its error is {error:.2g} where {allowed:.2g} is allowed"
        norm = _norm(outputs[0])  # reaches the elements that the samples miss
        if not abs(norm - self._torch_norm) <= _NORM_TOLERANCE * self._torch_norm:
            return f"its result has norm {norm:.4g} where torch's has {self._torch_norm:.4g}"
        plan.checked = True
        return None

    def _allocate(self) -> Outputs:
        return tuple(
            torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._problem.device)
            for like in self._graph.outputs
        )

    def _bind(self, plan: Plan, inputs: Inputs, outputs: Outputs) -> Callable[[], None]:
        launch = self._problem.around(
            plan.launches.get(self._handle) or plan.build(self._graph, self._handle)
        )

        def run() -> None:
            status = launch(inputs, outputs)
            if status == native.NO_WORKSPACE:
                raise torch.OutOfMemoryError(f"The workspace of {plan} does not fit.")
            if isinstance(status, int):
                cudnn.check(status, "a launch")

        return run

    def _errors(self, inputs: Inputs, outputs: Outputs) -> Iterator[tuple[float, float]]:
        """Each sample's error, with the error that its type always allows."""
        for sample, exact in zip(self._problem.sample(inputs, outputs), self._exact or (), strict=True):
            scale = exact.square().mean().sqrt().item() or 1.0
            error = (sample.cpu().double() - exact).abs().max().item() / scale
            yield error, _TF32_FLOOR if self._flags.tf32 else _FLOORS.get(sample.dtype, 0.0)


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)).item()
