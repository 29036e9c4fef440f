"""Compute mode's random numbers are a function of the CUDA generator's seed and offset.

So restoring the CUDA random state repeats them, and the CPU's state is untouched. They are not the numbers
that a GPU would draw.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from .dispatch import Op

_current = threading.local()


def draws(op: Op) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def seed_of(device: torch.device, arguments: list[Any], advance: bool = False) -> int:
    """The seed for the op that is about to run. Its CUDA kernel advances the generator, if it is run."""
    index = torch.cuda.current_device() if device.index is None else device.index
    given = (each for each in arguments if isinstance(each, torch.Generator) and each.device.type == "cuda")
    source = next(given, torch.cuda.default_generators[index])
    offset = source.get_offset()
    if advance:
        source.set_offset(offset + 4)
    return hash((source.initial_seed(), offset)) % 2**63


def use(seed: int, op: Op, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Seed this thread's `generator`, and put it in the op's arguments if it takes one."""
    _current.generator = torch.Generator().manual_seed(seed)
    for position, argument in enumerate(op._schema.arguments):
        if argument.name == "generator":
            if position < len(args):
                args[position] = generator()
            else:
                kwargs["generator"] = generator()


def generator() -> torch.Generator:
    return _current.generator
