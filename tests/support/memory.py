"""Shorthand for the allocator's tests."""

import pytest
import torch

from binpool.alloc import adapter, core
from binpool.tools import sim

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def block(nbytes, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def extent(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def overlap(a, b):
    return a.start < b.stop and b.start < a.stop


def assert_books_right():
    for pointer in adapter.cores().values():
        assert core.library().binpool_verify(pointer) == b""


@pytest.fixture(autouse=True)
def nothing_unsafe():
    """Checks every test of a module that imports it."""
    yield
    if adapter.installed():
        assert_books_right()
    assert sim.counters().unsafe_unmaps == 0
