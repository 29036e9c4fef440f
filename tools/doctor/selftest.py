"""Runs the checks that need a device, and prints their findings as JSON.

Each group gets a forked process. After a failure the rest of the group gets a new one, so that a crash, a
hang or a broken context costs one finding.
"""

from __future__ import annotations

import json
import multiprocessing
from collections.abc import Iterator
from dataclasses import asdict
from multiprocessing.connection import Connection

import torch

from binpool import alloc

from ..console import progress
from . import allocator_rules, cudnn_rules, figures, memory_rules, stream_rules
from .findings import Check, Finding, examine, title

GROUPS = {
    "figures": figures.CHECKS,
    "memory": memory_rules.CHECKS,
    "streams": stream_rules.CHECKS,
    "cuDNN": cudnn_rules.CHECKS,
    "binpool": allocator_rules.CHECKS,
}
SECONDS_PER_CHECK = 300  # a first run may compile


def _serve(group: str, checks: list[Check], pipe: Connection) -> None:
    if group == "binpool":
        alloc.install()
    torch.manual_seed(0)
    for check in checks:
        pipe.send(finding := examine(group, check))
        if finding.status == "FAILED":
            return


def findings_of(group: str, checks: list[Check]) -> Iterator[Finding]:
    while checks:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_serve, args=(group, checks, theirs))
        child.start()
        theirs.close()
        failed = False
        while checks and not failed:
            finding = Finding(group, title(checks[0]), "FAILED", f"no answer in {SECONDS_PER_CHECK} s")
            try:
                finding = ours.recv() if ours.poll(SECONDS_PER_CHECK) else finding
            except EOFError:
                child.join()
                finding = Finding(
                    group, finding.check, "FAILED", f"its process ended with status {child.exitcode}"
                )
            checks, failed = checks[1:], finding.status == "FAILED"
            yield finding
        child.kill()
        child.join()


def main() -> None:
    findings = []
    bar = progress()
    bar.live.auto_refresh = False  # a thread that draws could hold a lock across a fork
    with bar:
        task = bar.add_task("Self-test", total=sum(map(len, GROUPS.values())))
        for group, checks in GROUPS.items():
            for finding in findings_of(group, checks):
                findings.append(asdict(finding))
                bar.update(task, advance=1, refresh=True)
    print(json.dumps(findings))


if __name__ == "__main__":
    main()
