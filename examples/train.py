"""An ordinary training script that knows nothing of binpool. Try: binpool run --simulate h100 train.py"""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()


def stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
model = nn.Sequential(stage(3, 32), stage(32, 64), head).cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(arguments.steps):
    images = torch.randn(arguments.batch_size, 3, 64, 64, device="cuda")
    labels = torch.randint(10, (arguments.batch_size,), device="cuda")
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"{arguments.steps} steps; peak {torch.cuda.max_memory_allocated() / 2**20:.1f} MiB")
