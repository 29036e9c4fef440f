import warnings

import pytest

from binpool.ops.ordering import passes


@pytest.fixture(autouse=True)
def triton_must_work(monkeypatch):
    """Otherwise a broken kernel would pass every test of values, on torch's operations."""
    monkeypatch.setattr(passes.triton, "failed", False)
    warnings.filterwarnings("error", ".*Triton failed")
