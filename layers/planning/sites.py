"""What the planner remembers of a layer."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import Any

from torch import nn

_numbers = itertools.count(1)


class Site:
    """A layer's name and the entries that it has used. A copy or a pickle keeps the name alone."""

    def __init__(self, kind: str, name: str | None = None) -> None:
        self.kind, self.name, self.number = kind, name, next(_numbers)
        self.entries: dict[tuple[Any, ...], Any] = {}
        self.routes: dict[Any, Any] = {}  # by kind of call: see `routes`
        self.finished: set[str] = set()  # the kinds of pass that it has been through

    def __str__(self) -> str:
        return self.name or f"{self.kind} {self.number}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.kind, self.name)


class Planned:
    """The base of every layer that the planner serves."""

    @cached_property
    def _site(self) -> Site:
        return Site(type(self).__name__)

    def __prepare_scriptable__(self) -> None:
        raise TypeError("torch.jit.script cannot compile binpool's layers. Call layers.revert(model) first.")


def name_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if name and isinstance(module, Planned):
            module._site.name = name
