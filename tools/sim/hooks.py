"""The simulator's Python side, which is put into torch when torch initialises CUDA."""

from functools import cache

import torch

from binpool.alloc import simulation

from . import recurrent


@cache
def prepare() -> None:
    if simulation.simulated():  # the variable that names this hook may reach a process with a real GPU
        recurrent.install()
        torch.cuda._lazy_call(_install)


def _install() -> None:
    if simulation.dry():
        from . import dry

        dry.install()
    else:
        from . import compute

        compute.install()
