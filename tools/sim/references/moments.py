"""The statistics step of a batch norm. Its CPU kernel sums in float32, and rounds the results to half."""

from __future__ import annotations

import torch
from torch import Tensor

from .table import reference


@reference("batch_norm_update_stats")
def moments(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
    count = x.numel() // len(mean)
    for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running.double().lerp(value.double(), momentum))
    return mean, variance
