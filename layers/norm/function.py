"""A training batch norm, with or without a residual and ReLU, as one autograd node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import eager, native
from ..planning import planner
from ..planning.sites import Site
from .geometry import Fusion, Geometry, statistics_dtype
from .problems import Backward, Forward

_known = eager.Memo()


class Passes:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.forward, self.backward = geometry, Forward(geometry), Backward(geometry)
        self.usual_backward = b""  # the signature of a gradient and saved tensors that need no copy


def describe(
    input: Tensor, per_channel: tuple[Tensor | None, ...], eps: float, fusion: Fusion
) -> Passes | None:
    """The passes of a call, fused if cuDNN has such a graph at all. None if the call is torch's."""
    key = native.signature(input, *per_channel), eps, fusion
    passes = _known.get(key)
    if passes is None:
        geometry = None if key[0] is None else Geometry.of(input, per_channel, eps)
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
        return _apply(input, residual, weight, bias, (passes, site, mean, variance, momentum))
    return planner.run(passes.forward, site, (input, residual, *per_channel, momentum))[0]


def _laid_out(tensor: Tensor, passes: Passes) -> Tensor:
    if not passes.geometry.channels_last:
        return tensor.contiguous()
    rows = tensor.movedim(1, -1)
    return tensor if rows.is_contiguous() else rows.contiguous().movedim(-1, 1)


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
        ctx.call = passes, site
        outputs = planner.run(passes.forward, site, (input, residual, weight, bias, *running))
        ctx.save_for_backward(
            input, weight, outputs[1], outputs[2], outputs[3] if passes.geometry.fusion else None
        )
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (passes, site), wanted = ctx.call, ctx.needs_input_grad
        inputs = gradient, *ctx.saved_tensors
        signature = eager.backward_signature(*inputs)
        if signature == passes.usual_backward:
            results = planner.run(passes.backward, site, inputs)
        # torch's kernel reads a broadcast gradient with no copy.
        elif signature and _as_described(passes.geometry, inputs) and 0 not in gradient.stride():
            gradient, input = _laid_out(gradient, passes), _laid_out(inputs[1], passes)
            passes.usual_backward = native.signature(gradient, input, *inputs[2:])
            results = planner.run(passes.backward, site, (gradient, input, *inputs[2:]))
        else:
            results = passes.backward.with_ops(inputs)
        return (
            results[0] if wanted[0] else None,
            results[3] if wanted[1] else None,
            results[1] if wanted[2] else None,
            results[2] if wanted[3] else None,
            None,
        )


_apply = eager.direct_apply(_BatchNorm)


def _as_described(geometry: Geometry, inputs: tuple[Any, ...]) -> bool:
    """A saved tensor can come back changed, through a saved-tensor hook or an assignment to `.data`."""
    whole, channels = (geometry.shape, geometry.dtype), geometry.shape[1:2]
    statistic = channels, statistics_dtype(geometry.dtype)
    mask = (channels[0] * geometry.values // 8,), torch.uint8
    expected = whole, whole, (channels, geometry.parameter_dtype), statistic, statistic, mask
    return all(
        tensor is None
        or (eager.is_like(tensor, *kind, geometry.device) and (kind is whole or tensor.is_contiguous()))
        for tensor, kind in zip(inputs, expected, strict=True)
    )
