"""Samples of a convolution's three passes in float64, on the host, in bounded memory.

The names are cuDNN's: y[n, k, p] is the sum over c and r of x[n, c, q] w[k, c, r], where
q = p stride - padding + r dilation. A transposed convolution swaps x and y.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..planning.problem import Shape
from .geometry import Window

_POINTS = 24
_SUMMED = 1 << 22  # elements in host memory at a time


def points(shape: Shape, count: int = _POINTS) -> Tensor:
    """Coordinates in a tensor of `shape`: its first element, its last, and others that never vary."""
    generator = torch.Generator().manual_seed(0)
    columns = [torch.randint(size, (count,), generator=generator, device="cpu") for size in shape]
    chosen = torch.stack(columns, dim=1)
    chosen[0], chosen[-1] = 0, torch.tensor(shape, device="cpu") - 1
    return chosen


def weight_points(shape: Shape) -> Tensor:
    """Fewer, because each is a sum over the whole batch."""
    return points(shape, 12)


def forward(x: Tensor, w: Tensor, window: Window, at: Tensor) -> Tensor:
    stride, padding, dilation, taps = _axes(w, window)
    group_size = w.shape[0] // window.groups
    values = []
    for n, k, *p in at.tolist():
        q = torch.tensor(p, device="cpu") * stride - padding + taps * dilation
        sources = x[n].narrow(0, k // group_size * w.shape[1], w.shape[1])
        values.append(_dot(sources, q, w[k], taps))
    return torch.stack(values)


def data_gradient(y: Tensor, w: Tensor, window: Window, at: Tensor) -> Tensor:
    stride, padding, dilation, taps = _axes(w, window)
    group_size = w.shape[0] // window.groups
    values = []
    for n, c, *q in at.tolist():
        offset = torch.tensor(q, device="cpu") + padding - taps * dilation
        reached = (offset % stride == 0).all(dim=1)
        group = slice(c // w.shape[1] * group_size, (c // w.shape[1] + 1) * group_size)
        values.append(_dot(y[n, group], offset[reached] // stride, w[group, c % w.shape[1]], taps[reached]))
    return torch.stack(values)


def weight_gradient(x: Tensor, y: Tensor, weight: Shape, window: Window, at: Tensor) -> Tensor:
    margins = [side for padding in reversed(window.padding) for side in (padding, padding)]
    images = max(1, _SUMMED // max(math.prod(x.shape[2:]), math.prod(y.shape[2:])))
    values = torch.zeros(len(at), dtype=torch.float64, device="cpu")
    for index, (k, c, *r) in enumerate(at.tolist()):
        channel = k // (weight[0] // window.groups) * weight[1] + c
        axes = zip(r, window.dilation, window.stride, y.shape[2:], strict=True)
        touched = [slice(tap * gap, tap * gap + (size - 1) * step + 1, step) for tap, gap, step, size in axes]
        for xs, ys in zip(x[:, channel].split(images), y[:, k].split(images), strict=True):
            padded = functional.pad(xs.cpu().double(), margins)
            values[index] += (padded[(slice(None), *touched)] * ys.cpu().double()).sum()
    return values


def _axes(w: Tensor, window: Window) -> tuple[Tensor, ...]:
    taps = torch.ones(w.shape[2:], device="cpu").nonzero()
    return *(torch.tensor(part, device="cpu") for part in window[:3]), taps


def _dot(planes: Tensor, at: Tensor, filters: Tensor, taps: Tensor) -> Tensor:
    """The sum of planes[:, at[i]] filters[:, taps[i]]. A place outside the planes counts as zero."""
    inside = ((at >= 0) & (at < torch.tensor(planes.shape[1:], device="cpu"))).all(dim=1)
    weights = filters.cpu().double()[(slice(None), *taps[inside].T)]
    return (planes[(slice(None), *at[inside].T)].cpu().double() * weights).sum()
