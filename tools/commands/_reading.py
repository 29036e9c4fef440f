"""What the commands that read a file share."""

from __future__ import annotations

import sys
from pathlib import Path

from .. import traces
from ..console import progress
from ..traces.stacks import printable


def read_with_progress(path: Path) -> traces.Capture:
    if not sys.stderr.isatty():  # a log gets no bar, so an error stays one line
        return traces.read(path)
    bar = progress()
    bar.live.transient = True
    with bar:
        task = bar.add_task(f"Reading {printable(path.name).replace('[', '(')}", total=100)
        return traces.read(path, lambda share: bar.update(task, completed=100 * share))
