"""Whether a process is simulated, and dry, is the loaded library's to say."""

import os

import pytest
import torch

from binpool.alloc import simulation
from binpool.tools import sim

pytestmark = pytest.mark.device(simulated=True, fresh=True)


def test_the_mode_follows_configure_and_asking_leaves_cuda_alone():
    assert simulation.simulated() and simulation.dry()
    sim.configure(compute=True)  # raises if CUDA has been initialised
    assert simulation.simulated() and not simulation.dry()
    sim.configure(compute=False)
    assert simulation.dry()


@pytest.mark.parametrize("compute", [False, True])
def test_the_environment_cannot_change_the_mode_of_a_running_device(compute):
    sim.configure(compute=compute)
    torch.empty(1, device="cuda")
    os.environ.update(BINPOOL_SIMULATE="", BINPOOL_COMPUTE="" if compute else "1")
    assert simulation.simulated()
    assert simulation.dry() != compute
