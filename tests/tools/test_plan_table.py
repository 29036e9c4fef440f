"""The table that `layers.plans()`, the demo and reports print."""

import random

import pytest

from binpool.alloc.plan_table import plan_table
from binpool.tools.report.plans import plan_rows

PASSES = ["forward", "input gradient", "weight gradient"]


def record(layer, pass_name="forward", problem="conv", **fields):
    usual = {"device": 0, "plan": "cudnn engine 62 (2=4 13=0)", "workspace_bytes": 1536, "seconds": 1.25e-4}
    names = {"layer": layer, "pass_name": pass_name, "problem": problem}
    return usual | names | {"checked": True, "reason": "fastest"} | fields


def test_equal_problems_are_shown_once():
    records = [record(f"block{index}.conv", name, "conv 8x3x32x32") for index in range(5) for name in PASSES]
    records.insert(3, record("a.very.long.path.to.the.norm", problem="batch norm", checked=False))
    records += [record(name, problem="lone", plan="torch", seconds=None, checked=False) for name in "abc"]
    assert plan_table(records).splitlines() == [
        "layer                    pass             plan             workspace     ms  why",
        "-" * 80,
        "conv 8x3x32x32",
        "  block0.conv            forward          cudnn engine 62   1.50 KiB  0.125    1",
        "  block1.conv            input gradient   cudnn engine 62   1.50 KiB  0.125    1",
        "  and 3 more             weight gradient  cudnn engine 62   1.50 KiB  0.125    1",
        "batch norm",
        "  ...g.path.to.the.norm  forward          cudnn engine 62   1.50 KiB  0.125    2",
        "lone",
        "  a                      forward          torch             1.50 KiB      -    1",
        "  and 2 more",
        "-" * 80,
        "1: fastest",
        "2: fastest; unchecked",
    ]


def test_what_differs_is_never_merged():
    shown = plan_table([record("a"), record("b", plan="cudnn engine 7"), record("c", device=1)])
    assert all(text in shown for text in ("engine 62", "engine 7", "conv on GPU 0", "conv on GPU 1"))


def test_a_limit_keeps_the_largest_workspaces_in_order_and_says_so():
    sizes = [5, 1, 9, 2]
    records = [record("a", problem=f"p{size}", workspace_bytes=size, reason=f"r{size}") for size in sizes]
    *lines, last = plan_table(records, 2).splitlines()
    assert [line for line in lines if line[0] in "p123"] == ["p5", "p9", "1: r5", "2: r9"]
    assert "2 of 4 problems" in last


@pytest.mark.parametrize("seed", range(20))
def test_whatever_a_dump_holds_fits_80_columns(seed):
    rng = random.Random(seed)

    def value():
        text = "".join(rng.choices("abcdefg .\n", k=rng.choice([0, 5, 30, 300])))
        return rng.choice([text, text, None, rng.getrandbits(70), 1e300, float("nan"), []])

    section = [{key: value() for key in record("") if rng.random() < 0.9} for _ in range(rng.randint(1, 30))]
    assert max(map(len, plan_table(plan_rows(section)).splitlines())) == 80
