"""The targets of `binpool bench memory`. One that needs a rival or a program that was not run is left out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

_CARD_FACTOR, _CARD_SLACK_BYTES = 1.03, 64 << 20
_HELD_WITH_STREAMS = 2
_DRIVER_SHARE = 0.9
_SPEED_UP = 4

Rows = list[dict[str, Any]]
Verdict = tuple[str, str, str, bool]


def judge(label: str, rows: Rows) -> list[dict[str, Any]]:
    ran = rows[0]["allocators"]
    one_stream = [row for row in rows if row["streams"] == 1]
    verdicts = [_every_card(label, rows)]
    if "expandable" in ran:
        verdicts.append(_no_worse("smallest card", "smallest_card_bytes", label, rows))
    if several := [row for row in rows if row["streams"] > 1]:
        worst = max(_over_live(row, label, "held_bytes") for row in several)
        target = f"at most {_HELD_WITH_STREAMS}"
        verdicts.append(("held, several streams", f"{worst:.3f}", target, worst <= _HELD_WITH_STREAMS))
    if "expandable" in ran:
        if one_stream:
            verdicts.append(_no_worse("held, one stream", "held_bytes", label, one_stream))
        verdicts += _driver_time(label, rows)
    if "torch" in ran:
        verdicts += _speed(label, rows)
    keys = ("measure", "result", "target", "met")
    return [{"allocator": label, **dict(zip(keys, verdict, strict=True))} for verdict in verdicts]


def _over_live(row: dict[str, Any], label: str, key: str) -> float:
    return (row["allocators"][label][key] or math.inf) / row["peak_live_bytes"]


def _every_card(label: str, rows: Rows) -> Verdict:
    ratios = [(_over_live(row, label, "smallest_card_bytes"), row) for row in rows]
    over = [
        row["program"] for r, row in ratios if r > _CARD_FACTOR + _CARD_SLACK_BYTES / row["peak_live_bytes"]
    ]
    result = f"{min(r for r, _ in ratios):.3f} to {max(r for r, _ in ratios):.3f}"
    if over:
        result += f"; over on {', '.join(over)}"
    return "smallest card, each", result, f"at most {_CARD_FACTOR} + {_CARD_SLACK_BYTES >> 20} MiB", not over


def _no_worse(measure: str, key: str, label: str, rows: Rows) -> Verdict:
    ours, theirs = (
        geometric_mean(_over_live(row, each, key) for row in rows) for each in (label, "expandable")
    )
    return f"{measure}, geometric mean", f"{ours:.4f}", f"at most expandable's {theirs:.4f}", ours <= theirs


def _driver_time(label: str, rows: Rows) -> Iterator[Verdict]:
    pairs = [[row["allocators"][each]["tight_driver_ms"] for each in (label, "expandable")] for row in rows]
    if shares := [ours / theirs for ours, theirs in pairs if ours and theirs]:
        mean = geometric_mean(shares)
        result = f"{mean:.3f}, on the {len(shares)} where both fit"
        yield (
            "driver time over expandable's, geometric mean",
            result,
            f"at most {_DRIVER_SHARE}",
            mean <= _DRIVER_SHARE,
        )


def _speed(label: str, rows: Rows) -> Iterator[Verdict]:
    for threads in rows[0]["allocators"][label]["nanoseconds"]:
        pairs = [
            [row["allocators"][each]["nanoseconds"][threads] for each in ("torch", label)] for row in rows
        ]
        gains = [theirs / ours for theirs, ours in pairs]
        mean = geometric_mean(gains)
        measure = f"times faster than torch, {threads} thread{'s' * (threads != '1')}, geometric mean"
        yield (
            measure,
            f"{mean:.2f} ({min(gains):.2f} to {max(gains):.2f})",
            f"at least {_SPEED_UP}",
            mean >= _SPEED_UP,
        )
