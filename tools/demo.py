"""The training behind `binpool demo`, in a process that already has its device and allocator."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from binpool import alloc, layers
from binpool.alloc import format_size, simulation
from binpool.alloc.statistics import current_document

from . import console, models
from .processes.launch import device_label

_CLASSES = 10


def _batches(size: int, side: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each class is a fixed pattern under noise, so there is something to learn."""
    patterns = torch.randn(_CLASSES, 3, side, side, device="cuda")
    while True:
        labels = torch.randint(_CLASSES, (size,), device="cuda")
        images = patterns[labels] + torch.randn(size, 3, side, side, device="cuda")
        yield images.contiguous(memory_format=torch.channels_last), labels


def train(steps: int) -> dict[str, Any]:
    real_values = not simulation.dry()
    on_cpu = real_values and simulation.simulated()
    batch, side = (16, 32) if on_cpu else (128, 224)
    torch.manual_seed(0)
    model = layers.convert(models.resnet18(_CLASSES)).cuda()
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses, data = [], _batches(batch, side)
    with console.progress() as bar:
        task = bar.add_task(f"Training on {device_label()}", total=steps)
        for _ in range(steps):
            images, labels = next(data)
            with torch.autocast("cuda", torch.bfloat16, enabled=not on_cpu):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if real_values:
                losses.append(loss.item())
                bar.update(task, description=f"Loss {losses[-1]:.3f} on {device_label()}")
            bar.advance(task)
    return {
        "device": device_label(),
        "model": f"ResNet-18, batch {batch}, {side} x {side}, {'fp32' if on_cpu else 'bf16'}, channels-last",
        "losses": losses if real_values else None,
        "plans": [asdict(record) for record in layers.plans()],
        "statistics": current_document() if alloc.installed() else None,
        "summary": alloc.summary()
        if alloc.installed()
        else f"torch's own allocator: peak live {format_size(torch.cuda.max_memory_allocated())}, "
        f"peak held {format_size(torch.cuda.max_memory_reserved())}.",
    }
