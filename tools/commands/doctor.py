"""`binpool doctor`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Annotated

import typer

from .. import sim
from ..console import JsonFlag, envelope, progress, show, show_json
from ..doctor.findings import Finding, examine
from ..processes.allocators import Allocator
from ..processes.launch import call_in_child


def command(
    simulate: Annotated[bool, typer.Option("--simulate", help="Run the self-test on the simulator.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check the installation, and on a GPU everything that the simulator assumes about one.

    Paste the output into a bug report. Exit status: 0 if nothing failed, else 1.

    Example: binpool doctor
    """
    from ..doctor import installation

    with progress() as bar:
        findings = [
            examine("installation", check) for check in bar.track(installation.CHECKS, description="Set-up")
        ]
    device = "simulated" if simulate else "GPU" if sim.gpu_count() else None
    if any(finding.status == "FAILED" for finding in findings):
        device, closing = None, "The self-test was not run. Mend the installation first."
    elif device:
        target = "binpool.tools.doctor.selftest:run"
        found = call_in_child(target, allocator=Allocator.torch, simulate=simulate, devices=2, compute=True)
        findings += [Finding(**each) for each in found]
        closing = "The self-test ran on " + (
            "the simulator, so it says nothing of a GPU." if simulate else "the GPU."
        )
    else:
        closing = "The self-test needs a GPU. To see it run without one: binpool doctor --simulate"
    counts = Counter(finding.status for finding in findings)
    if as_json:
        report = {"device": device, "ok": not counts["FAILED"]}
        show_json(envelope("doctor", report | {"findings": [asdict(finding) for finding in findings]}))
    else:
        _show(findings)
        show("", ", ".join(f"{count} {status}" for status, count in counts.items()) + f". {closing}")
    raise typer.Exit(1 if counts["FAILED"] else 0)


def _show(findings: list[Finding]) -> None:
    for group in dict.fromkeys(finding.group for finding in findings):
        show(group)
        for finding in findings:
            if finding.group == group:
                details = [f"{'':11}{line}" for line in finding.detail.splitlines() if line]
                show(f"  {finding.status:8} {finding.check}", *details)
