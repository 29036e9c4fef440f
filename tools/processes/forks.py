"""Calls functions in forked processes.

A process can install one allocator, once, and torch takes seconds to import. So one that has imported it, and
never touches CUDA, forks for each job. No job can then inherit anything from the one before.
"""

from __future__ import annotations

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from binpool.alloc import SetupError

from .. import sim
from ..console import UserError

Result = TypeVar("Result")

_KEPT_VARIABLES = ("BINPOOL_CACHE_DIR", "BINPOOL_CXXFLAGS")


def _ask(connection: Connection, function: Callable[..., Any], arguments: Any, seconds: float | None) -> Any:
    connection.send((function, arguments))
    if not connection.poll(seconds):
        raise TimeoutError(f"no answer in {seconds} s")
    result, error = connection.recv()
    if error:
        raise error
    return result


def _answer(connection: Connection, make: Callable[[], object] | None = None) -> None:
    """Serve calls until the caller hangs up. An error that is not meant for the user keeps its traceback."""
    made = cache(lambda: [make()] if make else [])
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments = pickle.loads(request)
            connection.send((function(*made(), *arguments), None))
        except (SetupError, UserError) as error:
            connection.send((None, error))
        except Exception:
            connection.send((None, RuntimeError(f"In a forked process:\n{traceback.format_exc()}")))


class Fork:
    """A context manager that owns one copy of this process, which keeps its state from call to call.

    If `make` is given, the copy calls it once, and passes what it made as the first argument of every call.
    """

    def __init__(self, make: Callable[[], object] | None = None) -> None:
        self._connection, theirs = multiprocessing.Pipe()

        def serve() -> None:
            self._connection.close()  # or the copy would outlive a caller that is killed
            _answer(theirs, make)

        self._process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        with theirs:
            self._process.start()

    def __enter__(self) -> Fork:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def call(self, function: Callable[..., Result], *arguments: Any, seconds: float | None = None) -> Result:
        """Raises `TimeoutError` after `seconds`, and `ChildProcessError` if the copy has died."""
        try:
            return _ask(self._connection, function, arguments, seconds)
        except (EOFError, ConnectionError):
            self._process.join()
            raise ChildProcessError(f"its process ended with status {self._process.exitcode}") from None


def _environment() -> dict[str, str]:
    """This process's, on the simulator, and without what would change an allocator behind the user's back."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT_VARIABLES or not name.startswith(("BINPOOL_", "PYTORCH_"))
    }
    return {**inherited, **sim.environment(), "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}


class ForkServer:
    """A context manager that owns a new Python on the simulator, which imports torch and `modules`.

    Each call runs in a fresh fork of it. `call` may be used from many threads.
    """

    def __init__(self, *modules: str) -> None:
        environment = _environment()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # The first statement keeps the user's own random.py or torch/ in this folder from being imported.
            code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as m; m.serve()"
            self._server = subprocess.Popen(
                [sys.executable, "-c", code, "torch", "cuda.bindings.driver", *modules],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def __enter__(self) -> ForkServer:
        return self

    def __exit__(self, *_: object) -> None:
        """End the server and any calls in progress."""
        os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        self._socket.close()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        ours, theirs = socket.socketpair()
        try:
            with Connection(ours.detach()) as connection:
                with theirs:
                    socket.send_fds(self._socket, [b"."], [theirs.fileno()])
                return _ask(connection, function, arguments, None)
        except (EOFError, OSError):
            raise SetupError("A process on the simulator died. Run `binpool doctor` to see why.") from None


def serve() -> None:
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # callers learn of a child's end from its socket
    requests = socket.socket(fileno=sys.stdin.fileno())
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _answer(Connection(descriptors[0]))
            finally:
                os._exit(0)
        os.close(descriptors[0])
    os.killpg(0, signal.SIGKILL)  # the caller has died
