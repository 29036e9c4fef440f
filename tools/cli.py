"""The `binpool` command.

A subcommand is a public module of `commands` or `bench` with a function `command`, and optionally
`SETTINGS`, the keyword arguments of typer's decorator. These modules import torch only when they run, so
help is instant and reports need no torch.
"""

from __future__ import annotations

import importlib
import pkgutil
import sys
from types import ModuleType

import typer

from binpool.alloc import SetupError

from . import bench, commands
from .console import UserError


def _group(package: ModuleType, summary: str) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    group.callback()(lambda: None)  # typer would flatten a group of one
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            group.command(found.name, **getattr(module, "SETTINGS", {}))(module.command)
    return group


def main() -> None:
    app = _group(commands, "A caching GPU allocator for PyTorch, and its tools. Start with: binpool demo")
    app.add_typer(_group(bench, "Measure binpool beside torch. Example: binpool bench latency"), name="bench")
    try:
        app(prog_name="binpool")
    except (SetupError, UserError) as error:
        print(f"binpool: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
