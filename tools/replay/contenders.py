"""The allocators that a replay can compare, each with its options."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from binpool import alloc

from ..console import UserError

NAMES = ("binpool", "cub", "torch", "expandable")


@dataclass(frozen=True)
class Contender:
    label: str
    name: str
    options: dict[str, str] = field(default_factory=dict, compare=False)

    def install(self) -> None:
        """Make this the allocator of a process that has not used CUDA."""
        try:
            if self.name in ("binpool", "cub"):
                options = {key: _literal(value) for key, value in self.options.items()}
                alloc.install(**{"policy": "cub" if self.name == "cub" else "arena", **options})
            else:
                _configure_torch({"expandable_segments": str(self.name == "expandable"), **self.options})
        except (TypeError, ValueError) as error:
            raise UserError(f"--allocator {self.label}: {error}") from None


def _configure_torch(settings: dict[str, str]) -> None:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # its successor is not in every supported torch
        try:
            torch.cuda.memory._set_allocator_settings(",".join(map(":".join, settings.items())))
        except RuntimeError as error:
            raise ValueError(str(error).splitlines()[0]) from None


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
    return Contender(label if options else name.lower(), name.lower(), options)
