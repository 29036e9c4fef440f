"""Convolutions and products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .table import reference

Sizes = list[int]


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


@reference("cudnn_convolution")
def forward(
    x: Tensor, weight: Tensor, padding: Sizes, stride: Sizes, dilation: Sizes, groups: int, *_: bool
) -> Tensor:
    return _convolve(x, weight, None, stride, padding, dilation, groups)


@reference("cudnn_convolution_transpose")
def transposed(
    x: Tensor,
    weight: Tensor,
    padding: Sizes,
    extra: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *_: bool,
) -> Tensor:
    return torch.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@reference("_conv_depthwise2d", "conv_depthwise3d")
def depthwise(x: Tensor, weight: Tensor, _: Sizes, *rest: Any) -> Tensor:
    bias, stride, padding, dilation = rest
    return _convolve(x, weight, bias, stride, padding, dilation, x.size(1))


@reference("cudnn_convolution_relu")
def with_relu(*args: Any) -> Tensor:
    return _convolve(*args).relu()


@reference("cudnn_convolution_add_relu")
def with_add_and_relu(x: Tensor, weight: Tensor, z: Tensor, alpha: float | None, *rest: Any) -> Tensor:
    return _convolve(x, weight, *rest).add(z, alpha=1 if alpha is None else alpha).relu()


@reference("mm.dtype", "bmm.dtype")
def product(left: Tensor, right: Tensor, _: torch.dtype) -> Tensor:
    return left @ right


@reference("addmm.dtype", "baddbmm.dtype")
def added_product(base: Tensor, left: Tensor, right: Tensor, _: torch.dtype, **scales: Any) -> Tensor:
    return (torch.addmm if left.dim() == 2 else torch.baddbmm)(base, left, right, **scales)


@reference("cudnn_grid_sampler")
def sample(x: Tensor, grid: Tensor) -> Tensor:
    return torch.grid_sampler_2d(x, grid, 0, 0, True)


@reference("cudnn_grid_sampler_backward")
def sample_backward(x: Tensor, grid: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, True, [True, True])
