"""The `plans` section of a statistics dump as plain text. It is here so that reports need no torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .sizes import format_size

_HEADS = ("layer", "pass", "problem", "first pass", "plan", "workspace", "budget", "time", "check", "reason")


def plan_table(records: Sequence[Mapping[str, Any]]) -> str:
    """Each record has the fields of a `layers.PlanRecord`."""
    if not records:
        return "No layer has run on a CUDA device yet."
    rows = [_HEADS, *map(_cells, records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells(record: Mapping[str, Any]) -> tuple[str, ...]:
    return (
        record["layer"],
        record["pass_name"],
        record["problem"],
        f"{record['first_kernel']}, {format_size(record['first_workspace_bytes'])}",
        record["plan"],
        format_size(record["workspace_bytes"]),
        "-" if record["budget_bytes"] is None else format_size(record["budget_bytes"]),
        "-" if record["seconds"] is None else f"{record['seconds'] * 1e3:.3f} ms",
        "-" if record["plan"] == "torch" else "checked" if record["checked"] else "unchecked",
        record["reason"],
    )
