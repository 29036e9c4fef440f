import contextlib

import pytest

from binpool.tools import replay


@pytest.fixture(scope="module")
def forks():
    """One server for a file's tests, and for the commands that they run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BINPOOL_LIMIT", "2MiB")  # the user's settings must not reach the contenders
        patch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
        with replay.fork_server() as server:
            patch.setattr(replay, "fork_server", lambda: contextlib.nullcontext(server))
            yield server
