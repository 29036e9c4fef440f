"""Where Triton cannot work, ops warn once and go on with torch's operations. And a GPU is taken for one."""

import itertools
import sys

import pytest
import torch

from binpool import ops
from binpool.alloc import simulation
from binpool.ops.ordering import selection
from support.children import run_script
from support.ordering import assert_equal, data, nbytes, peak

pytestmark = pytest.mark.device(compute=True, simulated=True)

BUDGET = 600_000
CALLS = {
    "sort": lambda library, x, **budget: library.sort(x.flatten(), stable=True, **budget),
    "topk": lambda library, x, **budget: library.topk(x.flatten(), 99_000, **budget)[:1],
    "median": lambda library, x, **budget: [library.median(x[:, :-1], **budget)],  # in several pieces
}


@pytest.mark.parametrize(
    ("name", "good_launches"), [("sort", 0), ("sort", 1), ("topk", 2), ("median", 1), ("median", 13)]
)
def test_a_launch_that_fails_midway_changes_neither_result_nor_bound(name, good_launches, monkeypatch):
    import triton

    x = data("normal", (300, 1000))
    there = x.cuda()  # first, since this is what puts Triton's interpreter in place
    launches, run = itertools.count(), triton.JITFunction.run

    def failing(*arguments, **options):
        if next(launches) >= good_launches:
            raise RuntimeError("Failed to find C compiler")
        return run(*arguments, **options)

    monkeypatch.setattr(triton.JITFunction, "run", failing)
    monkeypatch.setattr(selection.Selection, "_torch_is_faster", lambda _: False)
    with pytest.warns(RuntimeWarning, match="Triton failed: .*find C compiler") as caught, peak() as used:
        results = CALLS[name](ops, there, budget=BUDGET)
    for actual, expected in zip(results, CALLS[name](torch, x), strict=True):
        assert_equal(actual, expected)
    assert used.bytes - nbytes(results) <= BUDGET + 16_384 + 8 * 99_000 * (name == "topk")  # its indices
    ops.sort(there.flatten(), budget=BUDGET)
    assert len(caught) == 1 and next(launches) == good_launches + 1


def test_a_triton_that_cannot_be_imported(monkeypatch):
    monkeypatch.delattr(ops.ordering, "triton_passes", raising=False)
    monkeypatch.setitem(sys.modules, "binpool.ops.ordering.triton_passes", None)
    x = data("normal", (300_000,))
    with pytest.warns(RuntimeWarning, match="Triton failed: ModuleNotFoundError"):
        assert_equal(ops.sort(x.cuda(), budget=BUDGET).values, x.sort().values)


@pytest.mark.device(compute=False)
def test_with_no_c_compiler(tmp_path):
    source = """
        import torch
        from binpool import ops

        print(ops.kthvalue(torch.empty(1 << 20, device="cuda"), 5).values.shape)
    """
    done = run_script(tmp_path, source, CC="/bin/false", TRITON_CACHE_DIR=str(tmp_path))
    assert done.stdout == "torch.Size([])\n" and done.stderr.count("Triton failed") == 1


@pytest.mark.parametrize("card", ["", "h100"])
def test_a_leftover_variable_does_not_make_a_gpu_a_dry_run(card, monkeypatch):
    """The simulator stands in for the GPU: it computes, but its library cannot be found."""
    x, q = data("normal", (10_000,)), torch.tensor([0.1, 0.9])
    there = x.cuda()
    monkeypatch.setattr(simulation, "_computes", lambda: None)
    monkeypatch.setenv("BINPOOL_SIMULATE", card)
    monkeypatch.delenv("BINPOOL_COMPUTE", raising=False)
    assert_equal(ops.sort(there, budget=x.nbytes).values, x.sort().values)
    torch.testing.assert_close(ops.quantile(there, q.cuda(), budget=x.nbytes).cpu(), x.quantile(q))


@pytest.mark.device(compute=False)
def test_a_process_without_the_simulators_library_is_not_simulated(tmp_path):
    source = "from binpool.alloc import simulation; print(simulation.simulated(), simulation.dry())"
    done = run_script(tmp_path, source, LD_PRELOAD=None, BINPOOL_SIMULATE="h100", BINPOOL_COMPUTE=None)
    assert done.stdout == "False False\n"
