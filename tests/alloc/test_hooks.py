"""When the allocator calls other people's code, and under which locks."""

import ctypes
import threading
from pathlib import Path

import pytest
import torch

from binpool import alloc
from binpool.alloc import toolchain
from binpool.tools import sim
from support.memory import MIB, block

pytestmark = pytest.mark.device(fresh=True)


@pytest.fixture
def probe():
    torch.cuda.init()
    return ctypes.CDLL(toolchain.build_against_torch("probe.so", [Path(__file__).with_name("probe.cpp")]))


@pytest.mark.device(simulated=True)
@pytest.mark.parametrize(
    "_",
    [pytest.param(name, marks=pytest.mark.device(options={"backing": name})) for name in ("pages", "malloc")],
)
def test_trace_trackers_hear_before_memory_goes(probe, _):
    heard = []

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)
    def note(address, size):  # takes the GIL under the lock, which is safe only with this one thread
        heard.append(size * sim.accessible(address, size))

    probe.watch_unmapping(note)
    block(64 * MIB)
    held = sim.memory().used
    torch.cuda.empty_cache()
    assert sum(heard) == held >= 64 * MIB


def test_stacks_are_taken_outside_the_lock(probe):
    """Otherwise the thread without the GIL would wait for it under the lock that this one wants."""
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100)
    thread = threading.Thread(target=probe.churn, args=(200,), daemon=True)
    thread.start()
    while thread.is_alive():
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(512))
    assert alloc.stats().live_bytes == 0 and alloc.stats().hits >= 199
