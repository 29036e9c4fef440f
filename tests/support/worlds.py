"""Real processes in a process group, which stay up to run one function after another.

They are forks, so the test's own process must not have touched CUDA: such tests carry no `device` marker, and
do all their computing inside the ranks. Ranks meet through a file and talk over loopback.
"""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch import distributed

from . import devices

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
SECONDS = 240
_USED_BY_EVERY_RANK = ("torch._dynamo", "triton")  # imported once, before the forks


def _serve(rank, size, backend, store, setup, pipe):
    os.environ.update(LOOPBACK)
    devices.prepare(setup)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    timeout = timedelta(seconds=SECONDS)
    distributed.init_process_group(backend, store.as_uri(), timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class World:
    """`setup` is as for the `device` marker. Ranks share GPUs if there are too few."""

    def __init__(self, size, backend="gloo", **setup):
        self.size, self.backend = size, backend
        self.setup = devices.Setup(**{"compute": True, "devices": size, **setup})
        self.processes, self.pipes = [], []

    def _start(self):
        for name in _USED_BY_EVERY_RANK:
            importlib.import_module(name)
        self.folder = tempfile.TemporaryDirectory()
        context, store = multiprocessing.get_context("fork"), Path(self.folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.backend, store, self.setup, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, function, *arguments, dying=()):
        """What `function(*arguments)` returns on each rank. The ranks in `dying` give nothing."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = [None] * self.size
        waiting = {pipe: rank for rank, pipe in enumerate(self.pipes) if rank not in dying}
        try:
            while waiting:
                ready = wait(list(waiting), SECONDS)
                assert ready, f"ranks {list(waiting.values())} did not answer"
                rank = waiting.pop(ready[0])
                passed, results[rank] = ready[0].recv()
                assert passed, f"rank {rank} failed:\n{results[rank]}"
        except BaseException:
            self.close()  # the other ranks may be stuck in a collective
            raise
        return results

    def close(self):
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
