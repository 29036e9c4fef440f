"""`binpool demo`, `build` and `bench latency`, run from another folder as a user would."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from binpool.tools import sim

pytestmark = pytest.mark.slow


def binpool(folder, *arguments, statuses=(0,)):
    command = [sys.executable, "-m", "binpool.tools.cli", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode in statuses, done.stderr
    return done.stdout


def test_the_demo_shows_plans_and_bins_and_no_loss_that_is_not_real(tmp_path):
    shown = binpool(tmp_path, "demo", "--steps", "3", "--allocator", "cub")
    assert "layer4.1.conv2" in shown and "cudnn engine" in shown and "policy cub" in shown
    assert ("on simulated (h100)" in shown) == ("dry run" in shown) == ("loss went" not in shown)
    assert ("dry run" in shown) == sim.active()
    plans = shown[: shown.index("binpool on GPU")].splitlines()
    assert max(map(len, plans)) <= 80 and sum("forward" in line for line in plans) == 16  # of 40 layers


def test_with_real_values_the_demo_learns(tmp_path):
    result = json.loads(binpool(tmp_path, "demo", "--steps", "12", "--compute", "--json"))
    assert result["losses"][-1] < result["losses"][0] / 2
    assert result["statistics"]["options"]["policy"] == "arena" and len(result["plans"]) >= 99


def test_build_names_what_it_built(tmp_path):
    libraries = json.loads(binpool(tmp_path, "build", "--json"))["libraries"]
    assert len(libraries) == 2 and all(Path(library).is_file() for library in libraries)


def test_the_latency_benchmark_measures_both_allocators(tmp_path):
    result = json.loads(binpool(tmp_path, "bench", "latency", "--rounds", "1", "--json", statuses=(0, 1)))
    assert [row["live_blocks"] for row in result["rows"]] == [16, 1000, 100_000]
    assert all(row["torch_ns"] > 0 and row["binpool_ns"] > 0 for row in result["rows"])
    assert [row["fragments"] for row in result["slow_paths"]] == [1000, 100_000] * 4
    assert all(row["torch_us"] > 0 and row["binpool_us"] > 0 for row in result["slow_paths"])
