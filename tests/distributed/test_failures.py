"""When one rank fails, the others get an error, within the group's timeout."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
from torch import distributed

from binpool import layers
from support.worlds import World

TIMEOUT = 3
SLACK = 20  # for a busy machine. Without the group's timeout a rank would wait for minutes.


def run_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\."):
        torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def step_while_rank_one_fails(fail, in_backward):
    layer, input = (
        layers.SyncBatchNorm(3, device="cuda"),
        torch.randn(4, 3, device="cuda", requires_grad=True),
    )
    layer(input).sum().backward()
    layer.process_group = distributed.new_group(timeout=timedelta(seconds=TIMEOUT))
    output = layer(input) if in_backward else None
    distributed.barrier()
    if distributed.get_rank() == 1:
        return fail()
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=r"(?i)timed out|connection|closed|read error|broken pipe"):
        output.sum().backward() if in_backward else layer(input)
    assert time.monotonic() - started < TIMEOUT + SLACK
    assert torch.ones(4, device="cuda").sum().item() == 4  # the device is still usable, to save a checkpoint


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rank_that_runs_out_of_memory_and_lives_on(in_backward):
    with World(3) as world:
        world.run(step_while_rank_one_fails, run_out_of_memory, in_backward)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rank_that_is_killed(in_backward):
    with World(3) as world:
        world.run(step_while_rank_one_fails, die, in_backward, dying=[1])
