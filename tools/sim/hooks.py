"""The simulator's Python side, which is put into torch when torch initialises CUDA."""

import os
from functools import cache

import torch

from . import recurrent


@cache
def attach() -> None:
    recurrent.install()
    torch.cuda._lazy_call(_install)


def _install() -> None:
    if os.environ.get("BINPOOL_COMPUTE"):
        from . import compute

        compute.install()
    else:
        from . import dry

        dry.install()
