import warnings

import pytest

from binpool.ops import device


@pytest.fixture(autouse=True)
def triton_must_work(monkeypatch):
    """Otherwise a broken kernel would pass every test of values, on torch's operations."""
    monkeypatch.setattr(device, "_triton_failed", False)
    warnings.filterwarnings("error", ".*Triton failed")
