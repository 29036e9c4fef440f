"""The allocators that a replay can compare, each with its options."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..console import UserError
from ..processes.allocators import Allocator

NAMES = [allocator.value for allocator in Allocator]


@dataclass(frozen=True)
class Contender:
    label: str
    allocator: Allocator
    options: dict[str, str] = field(default_factory=dict, compare=False)

    def install(self) -> None:
        """Make this the allocator of a process that has not used CUDA."""
        read = _literal if self.allocator.is_ours else str
        try:
            self.allocator.install(**{key: read(value) for key, value in self.options.items()})
        except (TypeError, ValueError) as error:
            raise UserError(f"--allocator {self.label}: {error}") from None


def _literal(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def parse_contenders(specifications: Sequence[str] | None) -> list[Contender]:
    """Read values such as `torch`, `binpool,torch` and `cub:bin_growth=2,max_bin=30`. None means all four."""
    labels = [
        label.strip()
        for given in specifications or NAMES
        for label in ([given] if ":" in given else given.split(","))
    ]
    return [_parse(label) for label in dict.fromkeys(labels)]


def _parse(label: str) -> Contender:
    name, _, settings = label.partition(":")
    if name.lower() not in NAMES:
        raise UserError(f"There is no allocator {name!r}. Choose from: {', '.join(NAMES)}.")
    pairs = [setting.partition("=") for setting in settings.split(",") if setting.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise UserError(f"--allocator {label}: write options as NAME:OPTION=VALUE,OPTION=VALUE.")
    options = {key.strip(): value.strip() for key, _, value in pairs}
    return Contender(label if options else name.lower(), Allocator(name.lower()), options)
