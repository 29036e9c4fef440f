"""A training batch norm, with or without a residual and ReLU, as one autograd node."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from binpool.alloc.torch_private import saves_through_hooks

from .. import eager
from ..planning import planner, routes
from ..planning.sites import Site
from .geometry import Fusion, Geometry, statistics_dtype
from .problems import Backward, Forward


class Passes(routes.Route):
    def __init__(self, site: Site, key: Any, geometry: Geometry, wants_gradients: bool) -> None:
        self.geometry, self.forward, self.backward = geometry, Forward(geometry), Backward(geometry)
        self.records = wants_gradients
        self.usual_backward = b""  # the signature of a gradient and saved tensors that need no copy
        super().__init__(site, key, [self.forward, self.backward] if wants_gradients else [self.forward])


def describe(
    site: Site, input: Tensor, residual: Any, per_channel: tuple[Any, ...], eps: float, fusion: Fusion
) -> Passes | None:
    """The passes of a call, fused if cuDNN has such a graph at all. None if the call is torch's."""
    signature = eager.signature(input, residual if fusion == "add relu" else None, *per_channel)
    if signature is None:
        return None
    # torch's node saves other tensors than ours, so under checkpointing the geometry alone must choose.
    hooked = saves_through_hooks()
    key = signature, eps, fusion, hooked
    route: Any = routes.find(site, key) or (None if hooked else planner.overlook(site, key))
    route = route or _new_route(site, key, input, residual, per_channel)
    if hooked and isinstance(route, Passes):
        return None if route.forward.refusal or route.forward.on_request else route
    return None if route.direct else route


def _new_route(
    site: Site, key: Any, input: Tensor, residual: Any, per_channel: tuple[Any, ...]
) -> routes.Route:
    _, eps, fusion, _ = key
    geometry = Geometry.of(input, per_channel, eps)
    if geometry is None:
        return routes.Route(site, key, [])
    if geometry.channels_last and not geometry.shape[1] % 8 and not geometry.refusal():
        geometry = replace(geometry, fusion=fusion)
    operands = input, residual if geometry.fusion == "add relu" else None, *per_channel[:2]
    wanted = any(tensor is not None and tensor.requires_grad for tensor in operands)
    return Passes(site, key, geometry, wanted and torch.is_grad_enabled())


def normalise(
    passes: Passes, input: Tensor, residual: Tensor | None, per_channel: tuple[Any, ...], momentum: float
) -> Tensor:
    if passes.records:
        weight, bias, mean, variance = per_channel
        return _apply(input, residual, weight, bias, (passes, mean, variance, momentum))
    return planner.run(passes.forward, passes, (input, residual, *per_channel, momentum))[0]


def _laid_out(tensor: Tensor, passes: Passes) -> Tensor:
    """With the very strides of the layout: torch reads those of an axis of size 1 too."""
    rows = tensor.movedim(1, -1) if passes.geometry.channels_last else tensor
    return rows.contiguous().as_strided(passes.geometry.shape, passes.backward.strides)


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
        passes, mean, variance, momentum = rest
        ctx.passes = passes
        outputs = planner.run(
            passes.forward, passes, (input, residual, weight, bias, mean, variance, momentum)
        )
        ctx.save_for_backward(
            input, weight, outputs[1], outputs[2], outputs[3] if passes.geometry.fusion else None
        )
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        passes, wanted = ctx.passes, ctx.needs_input_grad
        inputs = gradient, *ctx.saved_tensors
        signature = eager.signature(*inputs)
        if signature == passes.usual_backward:
            results = planner.run(passes.backward, passes, inputs)
        # torch's kernel reads a broadcast gradient with no copy.
        elif (
            eager.suits_a_plan(signature)
            and _as_described(passes.geometry, inputs)
            and 0 not in gradient.stride()
        ):
            if gradient.stride() == inputs[1].stride() == passes.backward.strides:
                passes.usual_backward = signature
            gradient, input = _laid_out(gradient, passes), _laid_out(inputs[1], passes)
            results = planner.run(passes.backward, passes, (gradient, input, *inputs[2:]))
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
