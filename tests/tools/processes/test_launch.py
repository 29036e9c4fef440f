"""What a new Python is given, and what it gives back."""

import pytest

from binpool.alloc import SetupError
from binpool.tools import sim
from binpool.tools.processes.allocators import Allocator
from binpool.tools.processes.launch import Launch, call_in_child
from support.children import run_script


def test_expandable_segments_are_added_to_the_users_settings(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    found = Launch(Allocator.expandable).environment()["PYTORCH_ALLOC_CONF"]
    assert found == "max_split_size_mb:64,expandable_segments:True"


@pytest.mark.parametrize("allocator", list(Allocator))
def test_a_child_inherits_the_launch_as_it_was(allocator, monkeypatch):
    launch = Launch(allocator, convert=True, stats="s.json", root=7)
    for name, value in launch.environment().items():
        monkeypatch.setenv(name, value)
    assert Launch.inherited() == launch and Launch.inherited().allocator is allocator


def test_a_call_returns_its_result_whatever_else_was_printed():
    assert call_in_child("builtins:divmod", 7, 2) == [3, 1]
    assert call_in_child("builtins:print", "noise") is None


def test_a_call_that_fails_is_named():
    with pytest.raises(SetupError, match="sys:exit ended with status 5"):
        call_in_child("sys:exit", 5)


@pytest.mark.parametrize("preloaded", [True, False])
def test_the_simulators_hook_patches_torch_only_on_the_simulator(preloaded, tmp_path):
    source = "import torch; print(hasattr(torch.nn.LSTM.forward, '__wrapped__'))"
    variables = sim.environment() | ({} if preloaded else {"LD_PRELOAD": None, "LD_LIBRARY_PATH": None})
    assert run_script(tmp_path, source, **variables).stdout == f"{preloaded}\n"
