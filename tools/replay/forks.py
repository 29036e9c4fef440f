"""Calls functions in fresh processes on the simulator.

A process can install one allocator, once, and torch takes seconds to import. So a server imports it, never
touches CUDA, and forks for each call. No trial can then inherit anything from the one before.
"""

from __future__ import annotations

import gc
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from binpool.alloc import SetupError

from .. import sim
from ..console import UserError

Result = TypeVar("Result")

_PRELOADED = ("torch", "cuda.bindings.driver", "binpool.tools.replay.trials")
_KEPT_VARIABLES = ("BINPOOL_CACHE_DIR", "BINPOOL_CXXFLAGS")


def _environment() -> dict[str, str]:
    """This process's, on the simulator, and without what would change an allocator behind the user's back."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(("BINPOOL_", "PYTORCH_"))
    }
    return {**inherited, **sim.environment(), "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}


class Forks:
    """A context manager that owns the server. `call` may be used from many threads."""

    def __init__(self, also_import: Sequence[str] = ()) -> None:
        environment = _environment()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # The first statement keeps the user's own random.py or torch/ in this folder from being imported.
            code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as m; m.serve()"
            self._server = subprocess.Popen(
                [sys.executable, "-c", code, *_PRELOADED, *also_import],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def __enter__(self) -> Forks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the server and any calls in progress."""
        if self._server.returncode is None:
            os.killpg(self._server.pid, signal.SIGKILL)
            self._server.wait()
        self._socket.close()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        ours, theirs = socket.socketpair()
        try:
            with Connection(ours.detach()) as connection:
                with theirs:
                    socket.send_fds(self._socket, [b"."], [theirs.fileno()])
                connection.send((function, arguments))
                result, error = connection.recv()
        except (EOFError, OSError):
            raise SetupError("A process on the simulator died. Run `binpool doctor` to see why.") from None
        if error:
            raise error
        return result


def serve() -> None:
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # callers learn of a child's end from its socket
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            _answer(Connection(descriptors[0]))
        os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)  # the caller has died


def _answer(connection: Connection) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        try:
            function, arguments = connection.recv()
            connection.send((function(*arguments), None))
        except (SetupError, UserError) as error:
            connection.send((None, error))
        except Exception:
            connection.send((None, RuntimeError(f"On the simulator:\n{traceback.format_exc()}")))
    finally:
        os._exit(0)
