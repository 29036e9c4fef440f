"""Whole models as a release saves them. The files in tests/promises name the classes here, so keep those."""

import torch
from torch import nn

from binpool import layers


class Stem(nn.Conv2d):
    pass


class Norm(nn.BatchNorm2d):
    pass


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        return torch.relu(self.norm(self.conv(x)) + x)


def network():
    """Every layer that can be saved: torch's, a user's subclasses, lazy ones and one of binpool's own."""
    return nn.Sequential(
        *(Stem(2, 8, 1), Norm(8), nn.ReLU(), Residual(), layers.BatchNormReLU(8)),
        *(nn.ConvTranspose2d(8, 2, 1), nn.LazyBatchNorm2d(), nn.LazyConv2d(2, 1)),
        *(nn.Unflatten(2, (2, 2)), nn.Conv3d(2, 2, 1), nn.BatchNorm3d(2), nn.ConvTranspose3d(2, 2, 1)),
        *(nn.Flatten(2), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ConvTranspose1d(2, 2, 1)),
    )


def save(path):
    """Each model is trained for a step on the device, so it is saved with whatever that leaves on it."""
    torch.manual_seed(0)
    input, saved = torch.randn(4, 2, 4, 4), {}
    for fuse, sync in (False, False), (True, False), (False, True), (True, True):
        model = network()
        model(input)  # gives the lazy layers their shapes
        layers.convert(model.cuda(), fuse=fuse, sync=sync)
        model(input.cuda()).sum().backward()
        model.zero_grad()
        saved[fuse, sync] = model.cpu(), input, model(input).detach()
    torch.save(saved, path)
