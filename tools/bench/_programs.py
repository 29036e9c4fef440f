"""Programs that are hard on an allocator in different ways. Each yields at the end of every step.

What they allocate depends on shapes alone, so a dry run records it faithfully.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import Any

import torch
from torch import nn

from .. import models
from . import _networks as networks

Steps = Iterator[None]


def _on_device(build: Callable[[], nn.Module]) -> nn.Module:
    with torch.device("cuda"):
        return build()


def _train(build: Callable[[], nn.Module], batches: Iterable[tuple[Any, ...]], mixed: bool = True) -> Steps:
    model = _on_device(build)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            loss = model(*batch).float().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def _images(count: int, height: int, width: int) -> tuple[torch.Tensor]:
    return (torch.empty(count, 3, height, width, device="cuda"),)


def _tokens(count: int, length: int) -> tuple[torch.Tensor]:
    return (torch.zeros(count, length, dtype=torch.long, device="cuda"),)


def resnet50(random: Random) -> Steps:
    """Every step is the same."""
    return _train(models.resnet50, (_images(160, 224, 224) for _ in range(6)))


def image_sizes(random: Random) -> Steps:
    """As in detection, each batch has a size of its own."""
    sizes = [(random.randrange(448, 833, 32), random.randrange(448, 1345, 32)) for _ in range(24)]
    return _train(models.resnet50, (_images(12, *size) for size in sizes))


def growing_images(random: Random) -> Steps:
    """Yesterday's blocks are always a little too small."""
    return _train(networks.mobile_net, (_images(96, side, side) for side in range(112, 337, 8)))


def dense_batches(random: Random) -> Steps:
    """Concatenation makes many sizes, and the batch changes."""
    return _train(networks.dense_net, (_images(random.randrange(40, 97, 8), 224, 224) for _ in range(10)))


def text_lengths(random: Random) -> Steps:
    """Attention scores and logits dwarf everything else, and follow the length."""
    batches = (_tokens(8, random.randint(96, 1024)) for _ in range(30))
    return _train(lambda: networks.Transformer(width=768, depth=12, words=50304), batches)


def recomputation(random: Random) -> Steps:
    """Gradients that stay are allocated between large temporaries that go."""
    batches = (_tokens(4, random.randint(384, 2048)) for _ in range(16))
    return _train(lambda: networks.Transformer(width=2048, depth=18, words=32768, recompute=True), batches)


def decoding(random: Random) -> Steps:
    """Every layer's cache grows by one position at a time."""
    model = _on_device(lambda: networks.Transformer(width=2048, depth=10, words=32768)).bfloat16()
    for _ in range(4):
        count, caches = random.randint(12, 32), {}  # type: ignore[var-annotated]
        for length in [random.randint(128, 640), *[1] * 48]:
            with torch.no_grad():
                model(*_tokens(count, length), caches)
        yield


def graphs(random: Random) -> Steps:
    """A few huge tensors, whose sizes have a long tail."""

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        nodes = int(120_000 * random.lognormvariate(0, 0.55))
        return torch.empty(nodes, 100, device="cuda"), *_tokens(2, int(nodes * random.uniform(5, 15)))

    return _train(lambda: networks.GraphNet([100, 256, 256, 64]), (batch() for _ in range(60)), mixed=False)


def experts(random: Random) -> Steps:
    """The total is fixed, but its split between the experts never repeats."""
    batches = ((torch.empty(49152, 1024, device="cuda"),) for _ in range(24))
    return _train(lambda: nn.Sequential(*(networks.Experts(1024, 8, random) for _ in range(6))), batches)


def streams(random: Random) -> Steps:
    """A server answers each request on one of four streams."""
    model = _on_device(models.resnet50).eval()
    workers = [torch.cuda.Stream() for _ in range(4)]
    for _ in range(48):
        worker = random.choice(workers)
        [images] = _images(random.randint(4, 160), 224, 224)
        worker.wait_stream(torch.cuda.current_stream())
        images.record_stream(worker)
        with torch.no_grad(), torch.cuda.stream(worker):
            model(images)
        del images
        worker.synchronize()
        yield
