"""Writes what the allocator does to a trace, for `binpool report` and `binpool replay`."""

from __future__ import annotations

import atexit
import json
import os
import warnings
from ctypes import c_char_p, c_int, c_void_p
from pathlib import Path

from . import adapter, core, statistics
from .errors import SetupError
from .simulation import simulated

FORMAT = "binpool-trace"
VERSION = 1

_SIGNATURES = {
    "record_start": (c_void_p, c_int, c_void_p),
    "record_step": (None, c_void_p),
    "record_stop": (c_int, c_void_p, c_char_p),
}

_open_files: set[Path] = set()


class Recording:
    """The context manager that `record` returns."""

    def __init__(self, path: Path, stacks: bool) -> None:
        self._path, self._stacks = path, stacks
        self._recorder: int | None = None

    def __enter__(self) -> Recording:
        self._library = adapter.library()
        core.declare(self._library, _SIGNATURES)
        self._target = self._path.resolve()
        if self._recorder is not None or self._target in _open_files:
            raise ValueError(f"{self._path} is already being recorded to. Give each recording its own file.")
        self._file = self._path.open("wb", buffering=0)
        try:
            self._start()
        except BaseException:
            self._file.close()
            raise
        self._process = os.getpid()
        _open_files.add(self._target)
        atexit.register(self._stop)  # for a block that a daemon thread or a generator never leaves
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def step(self) -> None:
        """Mark the end of an iteration. A replay takes it that every stream has finished by then."""
        if self._recorder is not None:
            self._library.binpool_record_step(self._recorder)

    def _start(self) -> None:
        import torch

        from . import torch_private

        header = {
            "format": FORMAT,
            "version": VERSION,
            "simulated": simulated(),
            "torch": torch.__version__,
            "root": str(Path(__file__).parents[1]),  # tells binpool's frames from the program's
        }
        self._file.write(f"{json.dumps(header)}\n".encode())
        current_node = id(torch_private.current_autograd_node) if self._stacks else None
        self._recorder = self._library.binpool_record_start(self._file.fileno(), current_node)
        if self._recorder is None:
            raise SetupError("Too many recordings or threads are open at once. End one first.")

    def _stop(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None or os.getpid() != self._process:
            return
        atexit.unregister(self._stop)
        stats = "null"
        # These warn, since raising would hide the program's own error, or stop it from saving its work.
        try:
            stats = json.dumps(statistics.current_document())
        except Exception as error:  # a section's provider is anyone's code
            warnings.warn(f"{self._path} lacks the statistics: {error!r}", RuntimeWarning, stacklevel=3)
        finally:
            with self._file:
                failure = self._library.binpool_record_stop(recorder, f'["end",{stats}]\n'.encode())
            _open_files.remove(self._target)
        if failure:
            warnings.warn(f"{self._path} stops early: {os.strerror(failure)}", RuntimeWarning, stacklevel=3)


def record(path: str | os.PathLike[str], *, stacks: bool = True) -> Recording:
    """Inside the `with` block, write every thread's allocations on every device to `path`. Needs `install()`.

    The trace begins with what is already live, and ends with the statistics. It is written as it happens, in
    bounded memory, so it opens even if the process is killed. `stacks=False` leaves out the source lines and
    modules, which are most of the cost.
    """
    target = Path(path).expanduser()
    if target.suffix == ".gz":
        raise ValueError(f"{target}: a trace is written plain, so that a cut one opens. Gzip it afterwards.")
    return Recording(target, stacks)
