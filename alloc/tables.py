"""A statistics dump as plain text."""

from __future__ import annotations

from typing import Any

from .sizes import format_size

_SIZES = ("live", "idle", "pending", "held", "peak_live")
_COUNTS = ("hits", "misses", "driver_calls")


def render(document: dict[str, Any]) -> str:
    tables = [_device_table(document, device) for device in document["devices"]]
    return "\n\n".join(tables) or "binpool has served no request yet."


def _cells(figures: dict[str, Any]) -> list[str]:
    sizes = (format_size(figures[f"{name}_bytes"]) for name in _SIZES)
    return [*sizes, *(f"{figures[name]:,}" for name in _COUNTS)]


def _device_table(document: dict[str, Any], device: dict[str, Any]) -> str:
    rows = [["bin", *(name.replace("_", " ") for name in _SIZES + _COUNTS)]]
    for row in device["bins"]:
        rows.append([f"<= {format_size(row['bin_bytes'])}" if row["bin_bytes"] else "larger", *_cells(row)])
    rows.append(["all", *_cells(device)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    rule = "-" * len(lines[0])
    backing = f"{format_size(device['page_bytes'])} pages" if device["page_bytes"] else "cuMemAlloc"
    title = (
        f"binpool on GPU {device['device']} ({device['name']}, "
        f"{format_size(device['total_bytes'])}): policy {document['options']['policy']}, {backing}"
    )
    footer = (
        f"Peak held {format_size(device['peak_held_bytes'])}; {device['pages_moved']:,} pages moved, "
        f"{device['synchronizations']:,} synchronisations, {device['ooms']:,} out-of-memory errors."
    )
    return "\n".join([title, lines[0], rule, *lines[1:-1], rule, lines[-1], footer])
