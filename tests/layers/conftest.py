import math

import pytest
import torch

from binpool import layers
from binpool.layers import native
from binpool.layers.planning import passes, store, timing
from support.layer_checks import CountedLaunch


@pytest.fixture(autouse=True)
def new_job(request, monkeypatch):
    """Each test starts at the first pass. Saved plans are shared, since compiling one takes seconds."""
    folder = request.config.cache.mkdir("binpool-plans")
    monkeypatch.setattr(store, "_folder", lambda: folder)
    monkeypatch.setattr(passes, "waiting", None)
    monkeypatch.setattr(native, "launcher", CountedLaunch)
    passes._returns.clear()
    layers.configure(workspace="free", tuning_seconds=math.inf)
    torch.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def empty_store(new_job, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_folder", lambda: tmp_path / "plans")
    return tmp_path / "plans"


@pytest.fixture
def no_tf32():
    before = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    torch.backends.cudnn.conv.fp32_precision = before


@pytest.fixture
def untimed(monkeypatch):
    """cuDNN's ranking decides, so that on a GPU too the test runs cuDNN's plans, however fast torch is."""
    monkeypatch.setattr(timing, "timer", lambda: None)


class Clock:
    """A timer that launches each kernel once and reports what `seconds` says."""

    def __init__(self):
        self.timed = []
        self.seconds = lambda name: 2e-3 if name == "torch" else 1e-3

    def __call__(self, name, launch, best):
        launch()
        self.timed.append(name)
        return self.seconds(name)


@pytest.fixture
def clock(empty_store, monkeypatch):
    made = Clock()
    monkeypatch.setattr(timing, "timer", lambda: made)
    return made
