"""What was written against a release still runs, and what a release stored still opens.

Each folder here was made by that commit: see tests/support/release.py. Nothing in one may be edited.
"""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from binpool import alloc, layers
from support import interface, release, saved_models
from support.layer_checks import distance, results
from support.recordings import run_command

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
pytestmark = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def stored(path):
    return json.loads(path.read_text())


def test_every_name_argument_and_flag_is_still_there(folder):
    assert list(interface.breaks(stored(folder / "interface.json"), interface.describe())) == []


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda now: now.pop("ops.sort"), "ops.sort is gone"),
        (lambda now: now["binpool run"].pop(1), "binpool run no longer takes -m as it did"),
        (lambda now: now["ops.median"].insert(0, now["ops.median"].pop(1)), "ops.median has moved input"),
        (lambda now: now["ops.sort"][1].update(default="0"), "ops.sort has another default for dim"),
        (lambda now: now["ops.det"].append({"name": "x", "kind": "keyword_only"}), "ops.det now requires x"),
    ],
)
def test_a_break_would_be_seen(folder, change, found):
    released, now = stored(folder / "interface.json"), stored(folder / "interface.json")
    change(now)
    assert next(interface.breaks(released, now)) == found


def test_a_pickle_finds_each_public_function_and_class(folder):
    assert pickle.loads((folder / "names.pickle").read_bytes()).items() <= dict(interface.public()).items()


@pytest.mark.parametrize("name", ["stats.json", "run.trace"])
def test_a_report_reads_all_of_it(folder, name, capsys, tmp_path):
    dump = stored(folder / "stats.json")
    status, output, errors = run_command(capsys, "report", folder / name, "--json")
    summary = json.loads(output)
    assert (status, errors) == (0, "") and len(summary["plans"]) == len(dump["sections"]["plans"]) > 0
    [device], [recorded] = summary["devices"], dump["devices"]
    assert device["oom"]["request_bytes"] == recorded["last_oom"]["request_bytes"]
    assert device["peak_held_bytes"] == recorded["peak_held_bytes"]
    assert run_command(capsys, "report", folder / name, "--html", tmp_path / "page.html")[0] == 0


@pytest.mark.device(compute=True, fresh=True)
def test_statistics_keep_their_keys(folder, tmp_path):
    list(release.train())
    alloc.dump(tmp_path / "stats.json")
    for part in (
        lambda dump: dump,
        lambda dump: dump["options"],
        lambda dump: dump["devices"][0],
        lambda dump: dump["devices"][0]["bins"][0],
        lambda dump: dump["sections"]["plans"][0],
    ):
        assert part(stored(folder / "stats.json")).keys() <= part(stored(tmp_path / "stats.json")).keys()


@pytest.mark.device(compute=True, fresh=True, simulated=True)
def test_saved_plans_spare_the_tuning(folder, tmp_path, monkeypatch):
    def chosen(records):
        return {(each["layer"], each["pass_name"]): each["plan"] for each in records if each["layer"] == "0"}

    saved_for = stored(next((folder / "plans").rglob("*.json")))["key"]["cudnn"]
    if saved_for != torch.backends.cudnn.version():
        pytest.skip(f"saved plans hold only for their own cuDNN, {saved_for}")
    (tmp_path / "lib").symlink_to(alloc.cache_dir() / "lib")
    shutil.copytree(folder / "plans", tmp_path / "plans")
    monkeypatch.setenv("BINPOOL_CACHE_DIR", str(tmp_path))
    list(release.train())
    records = [vars(record) for record in layers.plans()]
    assert chosen(records) == chosen(stored(folder / "stats.json")["sections"]["plans"])
    for path in (tmp_path / "plans").rglob("*.json"):  # tuning would have written one
        assert path.read_bytes() == (folder / path.relative_to(tmp_path)).read_bytes()


@pytest.mark.device(compute=True)
@pytest.mark.parametrize("fuse", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("sync", [False, True], ids=["local", "sync"])
def test_a_whole_model_loads_trains_and_reverts(folder, fuse, sync, monkeypatch):
    def kinds(model):
        return [type(module) for module in model.modules()]

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, input, output = torch.load(folder / "models.pt", weights_only=False)[fuse, sync]
    plain = saved_models.network()
    plain.load_state_dict(model.state_dict())
    plain(input)
    assert kinds(model) == kinds(layers.convert(copy.deepcopy(plain), fuse=fuse, sync=sync))
    torch.testing.assert_close(model(input), output)
    expected, actual = results(plain, [input]), results(model.cuda(), [input.cuda()])
    for name in "output", "input 0", "1.running_var", "3.conv.weight":
        assert distance(actual[name], expected[name]) < 1e-3, name
    assert {"0", "3.norm"} <= {record.layer for record in layers.plans()}
    assert kinds(layers.revert(model)) == kinds(plain)
