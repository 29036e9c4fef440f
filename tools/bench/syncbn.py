"""`binpool bench syncbn`: `layers.SyncBatchNorm` beside `torch.nn.SyncBatchNorm`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import typer

from ..arguments import SimulateFlag
from ..console import JsonFlag, Table, table
from ..processes.launch import call_in_child
from ._targets import VERDICTS, conclude

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("time", lambda seconds: f"{seconds * 1e6:.0f} us"),
    "peak_bytes": ("peak memory", lambda nbytes: f"{nbytes / 1024:,.1f} KiB"),
    "launches": ("launches", str),
    "collectives": ("collectives", str),
    "host_waits": ("host waits", str),
}
_LAYOUT_TARGET = "channels-last time, to contiguous"


def command(
    ranks: Annotated[int, typer.Option(min=2, max=16, help="Processes. With too few GPUs, they share.")] = 2,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Samples on each rank. Default: 64 on a GPU, 4 simulated.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed turns of each layer, on a GPU.")] = 30,
    simulate: SimulateFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Compare the time, peak memory, launches and collectives of one forward and backward pass.

    Without a GPU it runs on simulated cards, and gives no times. The status is 1 if a target is missed.

    Example: binpool bench syncbn --ranks 4
    """
    arguments = (f"{__package__}._syncbn_ranks:measure", ranks, batch_size, rounds)
    result = call_in_child(*arguments, simulate=simulate or None, devices=ranks, compute=True)
    targets = judge(result["cases"])
    conclude("syncbn", result | {"targets": targets}, [_case_table(result), _target_table(targets)], as_json)


def judge(cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each target with its worst case. `met` is None for one that this device cannot measure."""

    def target(name: str, pairs: dict[str, tuple[Any, Any]]) -> dict[str, Any]:
        ratios = {case: ours / peer for case, (ours, peer) in pairs.items() if peer is not None}
        if not ratios:
            return {"target": name, "worst_case": None, "ratio": None, "met": None}
        worst = max(ratios, key=ratios.__getitem__)
        return {"target": name, "worst_case": worst, "ratio": ratios[worst], "met": ratios[worst] <= 1}

    targets = [
        target(f"{label}, to torch's", {c["name"]: (c["binpool"][key], c["torch"][key]) for c in cases})
        for key, (label, _) in _FIGURES.items()
    ]
    times = {case["name"]: case["binpool"]["seconds"] for case in cases}
    twins = {case["name"]: (times[case["name"]], times[case["twin"]]) for case in cases if case["twin"]}
    return [*targets, target(_LAYOUT_TARGET, twins)]


def _case_table(result: dict[str, Any]) -> Table:
    title = (
        f"SyncBatchNorm, forward and backward, bfloat16 input: {result['device']}, {result['ranks']} ranks "
        f"on {result['devices']} devices over {result['backend']}. Rank 0's figures, as binpool / torch."
    )
    made = table(title, "case", "shape", *(label for label, _ in _FIGURES.values()), left=2)
    for case in result["cases"]:
        cells = [
            "not measured"
            if case["torch"][key] is None
            else f"{text(case['binpool'][key])} / {text(case['torch'][key])}"
            for key, (_, text) in _FIGURES.items()
        ]
        made.add_row(case["name"], " x ".join(map(str, case["shape"])), *cells)
    return made


def _target_table(targets: list[dict[str, Any]]) -> Table:
    made = table("Targets: no ratio above 1", "target", "worst case", "ratio", "", left=2)
    for target in targets:
        ratio = "" if target["ratio"] is None else f"{target['ratio']:.4f}"
        made.add_row(target["target"], target["worst_case"], ratio, VERDICTS[target["met"]])
    return made
