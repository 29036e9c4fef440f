"""A convolution as one autograd node."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import eager
from ..planning import planner
from ..planning.sites import Site
from .geometry import Geometry, Window
from .problems import Forward, InputGradient, WeightGradient

_known = eager.Memo()


class _Passes:
    def __init__(self, geometry: Geometry) -> None:
        self.geometry, self.forward = geometry, Forward(geometry)
        self.input_gradient, self.weight_gradient = InputGradient(geometry), WeightGradient(geometry)


def convolve(
    site: Site, input: Tensor, weight: Tensor, bias: Tensor | None, window: tuple[Any, ...]
) -> Tensor | None:
    """The convolution of a batched input with the fields of a `Window`, or None if the call is torch's."""
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        input, weight = _autocast(input, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    key = (eager.signature(input), eager.signature(weight), eager.signature(bias), window)
    passes = _known.get(key)
    if passes is None:
        geometry = Geometry.of(input, weight, bias, Window(*window))
        if geometry is None:
            return None
        passes = _known.keep(key, _Passes(geometry))
    if torch.is_grad_enabled():
        return _Convolution.apply(input, weight, bias, passes, site)
    return _forward(input, weight, bias, passes, site)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype or tensor.dtype is torch.float64 or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)


def _forward(input: Tensor, weight: Tensor, bias: Tensor | None, passes: _Passes, site: Site) -> Tensor:
    layout = passes.geometry.memory_format
    inputs = input.contiguous(memory_format=layout), weight.contiguous(memory_format=layout), bias
    return planner.run(passes.forward, site, inputs)[0]


class _Convolution(torch.autograd.Function):
    """Saves what torch's convolution saves, whichever plan runs."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, passes: _Passes, site: Site
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.passes, ctx.site = passes, site
        return _forward(input, weight, bias, passes, site)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), passes, wanted = ctx.saved_tensors, ctx.passes, ctx.needs_input_grad
        geometry = passes.geometry
        if not (
            eager.backward_on_device(gradient)
            and eager.still_is(input, geometry.input, geometry.dtype, geometry.device)
            and eager.still_is(weight, geometry.weight, geometry.dtype, geometry.device)
            and eager.still_is(gradient, geometry.output, geometry.dtype, geometry.device)
        ):
            bias_shape = geometry.output[1:2] if geometry.has_bias else None
            backward = torch.ops.aten.convolution_backward.default
            return *backward(gradient, input, weight, bias_shape, *geometry.window, wanted[:3]), None, None
        layout = geometry.memory_format
        gradient = gradient.contiguous(memory_format=layout)
        inputs = input.contiguous(memory_format=layout), weight.contiguous(memory_format=layout), gradient
        return (
            planner.run(passes.input_gradient, ctx.site, inputs)[0] if wanted[0] else None,
            planner.run(passes.weight_gradient, ctx.site, inputs)[0] if wanted[1] else None,
            gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None,
            None,
            None,
        )
