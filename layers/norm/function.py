"""A training batch norm, with or without a residual and ReLU, as one autograd node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import eager
from ..planning import planner
from ..planning.sites import Site
from .geometry import Fusion, Geometry
from .problems import Backward, Forward

_known = eager.Memo()


class Passes:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.forward, self.backward = geometry, Forward(geometry), Backward(geometry)


def describe(
    input: Tensor, per_channel: tuple[Tensor | None, ...], eps: float, fusion: Fusion
) -> Passes | None:
    """The passes of a call, fused if cuDNN has such a graph at all. None if the call is torch's."""
    key = (eager.signature(input), *map(eager.signature, per_channel), eps, fusion)
    passes = _known.get(key)
    if passes is None:
        geometry = Geometry.of(input, per_channel, eps)
        if geometry is None:
            return None
        if geometry.channels_last and not geometry.shape[1] % 8 and not geometry.refusal():
            geometry = replace(geometry, fusion=fusion)
        passes = _known.keep(key, Passes(geometry))
    return passes


def normalise(
    site: Site,
    passes: Passes,
    input: Tensor,
    residual: Tensor | None,
    per_channel: tuple[Any, ...],
    momentum: float,
) -> Tensor:
    if torch.is_grad_enabled():
        weight, bias, mean, variance = per_channel
        return _BatchNorm.apply(input, residual, weight, bias, (passes, site, mean, variance, momentum))
    return planner.run(passes.forward, site, (input, residual, *per_channel, momentum))[0]


def _laid_out(tensor: Tensor, passes: Passes) -> Tensor:
    if tensor.stride() == passes.backward.strides:
        return tensor
    return (
        tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if passes.geometry.channels_last
        else tensor.contiguous()
    )


class _BatchNorm(torch.autograd.Function):
    """Saves the input, weight, mean, inverse deviation and ReLU's mask, whichever plan runs."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        rest: Any,
    ) -> Tensor:
        passes, site, *running = rest
        ctx.passes, ctx.site = passes, site
        outputs = planner.run(passes.forward, site, (input, residual, weight, bias, *running))
        ctx.save_for_backward(
            input, weight, outputs[1], outputs[2], outputs[3] if passes.geometry.fusion else None
        )
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes, wanted = ctx.passes, ctx.needs_input_grad
        geometry = passes.geometry
        input, weight, *saved = ctx.saved_tensors
        if (
            eager.backward_on_device(gradient)
            and eager.still_is(gradient, geometry.shape, geometry.dtype, geometry.device)
            and eager.still_is(input, geometry.shape, geometry.dtype, geometry.device)
            and _vectors_unchanged(geometry, weight, saved)
            and 0 not in gradient.stride()  # torch's kernel reads a broadcast gradient with no copy
        ):
            inputs = _laid_out(gradient, passes), _laid_out(input, passes), weight, *saved
            results = planner.run(passes.backward, ctx.site, inputs)
        else:
            results = passes.backward.with_ops((gradient, input, weight, *saved))
        return (
            results[0] if wanted[0] else None,
            results[3] if wanted[1] else None,
            results[1] if wanted[2] else None,
            results[2] if wanted[3] else None,
            None,
        )


def _vectors_unchanged(geometry: Geometry, weight: Tensor | None, saved: list[Any]) -> bool:
    shape, device, (mean, inverse, mask) = geometry.shape[1:2], geometry.device, saved
    dtype = torch.float64 if geometry.dtype is torch.float64 else torch.float32
    return (
        (
            weight is None
            or (eager.still_is(weight, shape, geometry.parameter_dtype, device) and weight.is_contiguous())
        )
        and eager.still_is(mean, shape, dtype, device)
        and eager.still_is(inverse, shape, dtype, device)
        and (mask is None or eager.still_is(mask, (shape[0] * geometry.values // 8,), torch.uint8, device))
    )
