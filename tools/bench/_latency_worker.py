"""Measures for `binpool bench latency`. Each trial is a fork, since a process has one allocator for life."""

from __future__ import annotations

import ctypes
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy
import torch

from binpool import alloc
from binpool.alloc import toolchain
from binpool.tools import console, launch

LIVE_BLOCKS = (16, 1_000, 100_000)
_PAIRS = 200_000
_WARM_UP, _TIMED = 2, 3  # passes
_MOST_LIVE_BYTES = 8 << 30


def largest_size(live: int) -> int:
    """64 MiB, or less where that many blocks would not fit a modest card."""
    size = 64 << 20
    while live * size / numpy.log(size / 512) > _MOST_LIVE_BYTES:
        size //= 2
    return size


def _trial(library: str, allocator: str, live: int, seed: int) -> tuple[float, str]:
    """Nanoseconds per pair, and the device's label."""
    if allocator == "binpool":
        alloc.install()
    torch.cuda.init()
    random = numpy.random.default_rng(seed)
    slots = numpy.concatenate([numpy.arange(live), random.integers(live, size=_PAIRS)])
    sizes = numpy.exp(random.uniform(numpy.log(512), numpy.log(largest_size(live)), len(slots))).astype(
        "int64"
    )
    seconds = numpy.zeros(_WARM_UP + _TIMED)
    run = ctypes.CDLL(library).binpool_bench_latency
    run.restype = ctypes.c_char_p
    count, array = ctypes.c_int64, numpy.ctypeslib.ndpointer()
    run.argtypes = (count, count, array, array, count, array)
    if error := run(live, len(slots), slots, sizes, len(seconds), seconds):
        raise RuntimeError(error.decode())
    return float(numpy.median(seconds[_WARM_UP:])) / _PAIRS * 1e9, launch.device_label()


def main(rounds: int) -> None:
    library = str(toolchain.build_against_torch("latency.so", [toolchain.NATIVE / "bench/latency.cpp"]))
    trials = [
        (name, live, seed) for seed in range(rounds) for live in LIVE_BLOCKS for name in ("torch", "binpool")
    ]
    times: dict[tuple[str, int], list[float]] = {}
    with console.progress() as bar:
        for name, live, seed in bar.track(trials, description="Allocating"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                nanoseconds, device = pool.submit(_trial, library, name, live, seed).result()
            times.setdefault((name, live), []).append(nanoseconds)
    rows = []
    for live in LIVE_BLOCKS:
        theirs, ours = (statistics.median(times[name, live]) for name in ("torch", "binpool"))
        row = {
            "live_blocks": live,
            "largest_bytes": largest_size(live),
            "torch_ns": theirs,
            "binpool_ns": ours,
        }
        rows.append(row | {"speedup": theirs / ours})
    print(json.dumps({"device": device, "torch": torch.__version__, "rows": rows}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
