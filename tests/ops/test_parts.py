"""The small parts that the algorithms stand on."""

import random

import pytest
import torch

from binpool.ops.boxes import boxes
from binpool.ops.budget import host_available


@pytest.mark.parametrize("seed", range(40))
def test_boxes_cover_their_range_in_order(seed):
    rng = random.Random(seed)
    flat = torch.arange(torch.Size(shape := [rng.randint(1, 5) for _ in range(rng.randint(0, 4))]).numel())
    start, stop = sorted(rng.sample(range(len(flat) + 1), 2))
    limit, covered = rng.randint(1, 30), []
    for box in boxes(shape, limit, start, stop):
        inside = flat.view(shape)[box.slices].flatten().tolist()
        assert (inside[0], len(inside)) == (box.start, box.size) and box.size <= limit
        covered += inside
    assert covered == list(range(start, stop))


def test_host_memory_respects_a_container(tmp_path):
    (tmp_path / "memory.stat").write_text("file 999\nanon 1000\n")
    (tmp_path / "memory.max").write_text("5000\n")
    assert host_available(tmp_path) == 4000
    (tmp_path / "memory.max").write_text("max\n")
    assert host_available(tmp_path) > 1 << 20
