"""`binpool report`: where did the memory go?"""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from binpool.alloc import write_atomically

from ..console import JsonFlag, UserError, show, show_json


def command(
    file: Annotated[
        Path, typer.Argument(help="A statistics dump, a trace, a CSV trace or a torch memory snapshot.")
    ],
    html: Annotated[
        Path | None,
        typer.Option(metavar="PAGE", help="Write the report as one HTML file that works offline."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show where the memory went: the peak, who holds it, the bins, the plans, and why it ran out.

    Needs neither torch nor a GPU. Example: binpool report train.trace --html report.html
    """
    from ..report import render_page, show_summary, summarise
    from ._reading import read_with_progress

    if html and _same_file(html, file):
        raise UserError(f"--html {html} would overwrite the input. Choose another name.")
    capture = read_with_progress(file)
    summary = summarise(capture)
    if html:
        try:
            write_atomically(html, render_page(capture, summary))
        except OSError as error:
            raise UserError(f"cannot write {html}: {error.strerror}") from None
    if as_json:
        show_json(summary)
    elif html:
        show(f"Wrote {html}")
    else:
        show_summary(summary)
        name = shlex.quote(str(file))
        show(f"For the charts: binpool report {name} --html report.html")
        if capture.timelines:
            show(f"To compare allocators on it: binpool replay {name}")


def _same_file(first: Path, second: Path) -> bool:
    try:
        return first.expanduser().samefile(second.expanduser())
    except OSError:
        return False
