"""How a benchmark with targets ends. A target's `met` is None if this device cannot measure it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NoReturn

import typer

from ..console import Table, envelope, show, show_json

VERDICTS = {True: "met", False: "MISSED", None: "not measured"}


def conclude(name: str, result: dict[str, Any], tables: Iterable[Table], as_json: bool) -> NoReturn:
    """Print the result or its tables, and exit with 1 if one of its `targets` was missed."""
    if as_json:
        show_json(envelope(f"bench-{name}", result))
    else:
        show(*tables)
    raise typer.Exit(int(any(target["met"] is False for target in result["targets"])))
