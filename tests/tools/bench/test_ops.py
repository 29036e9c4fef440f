"""`binpool bench ops`."""

import json
import subprocess
import sys

import pytest

from binpool.tools.bench import _ops_cases
from binpool.tools.bench import ops as bench


def run(*arguments):
    command = [sys.executable, "-m", "binpool.tools.cli", "bench", "ops", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


def test_it_measures_beside_torch(capsys):
    done = run("--case", "sort", "--case", "det", "--elements", "100000", "--elements", "200000", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    _, sort, _, det = result["rows"]
    assert 4 < sort["peak"] <= sort["bound"] == 4.5 < 9 <= sort["torch_peak"]
    assert (sort["passes"], sort["correct"], det["correct"]) == (2, True, True)
    assert det["peak"] < 1.5 < 2 <= det["torch_peak"] and det["growth"] > 0
    for device, column in (("simulated (h100)", "CPU time"), ("GPU (any)", "time / torch")):
        bench._show({**result, "device": device})
        assert column in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--case", "shuffle"], "no case"), (["--elements", "5"], "at least")]
)
def test_bad_input(arguments, cause):
    done = run(*arguments)
    assert done.returncode == 2 and cause in done.stderr


def test_the_command_offers_every_case():
    assert [*(case.name for case in _ops_cases.CASES), "spread"] == bench._CASES


@pytest.mark.device(memory="16GiB", devices=3)
def test_27_gib_of_determinants_fit_three_16_gib_cards():
    result = _ops_cases.spread()
    assert result["input_bytes"] > 26 << 30
    assert [card["matrices"] for card in result["cards"]] == [1_500_000] * 3
    assert all(0 < card["peak_bytes"] < 1 << 30 for card in result["cards"])
