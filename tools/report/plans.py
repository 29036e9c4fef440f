"""Reads the layers' section of a statistics dump, which any version of the layers may have written."""

from __future__ import annotations

import math
from typing import Any

from ..traces.stacks import printable

_TEXTS = ("layer", "pass_name", "problem", "first_kernel", "plan", "reason")
_SIZES = ("first_workspace_bytes", "workspace_bytes", "budget_bytes")


def plan_rows(section: object) -> list[dict[str, Any]]:
    rows = section if isinstance(section, list) else []
    return [_row(row) for row in rows if isinstance(row, dict)]


def _row(row: dict[str, Any]) -> dict[str, Any]:
    seconds = row.get("seconds")
    return {
        **{key: printable(str(row.get(key) or ""), 160) for key in _TEXTS},
        **{key: row[key] if type(row.get(key)) is int else None for key in _SIZES},
        "device": row["device"] if type(row.get("device")) is int else None,
        "seconds": seconds if type(seconds) is float and math.isfinite(seconds) else None,
        "checked": row.get("checked") is True,
    }
