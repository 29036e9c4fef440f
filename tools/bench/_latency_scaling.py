"""The slow paths of `binpool bench latency`, with few and with many idle fragments in the cache.

Each case prepares the cache, and returns one operation. They are timed from Python, so a figure includes a
few microseconds of torch's, and on the simulator its driver's time.
"""

from __future__ import annotations

import time
from collections.abc import Callable

import torch
from cuda.bindings import driver

from binpool import alloc

FRAGMENTS = (1_000, 100_000)
_MIB = 1 << 20
_OPERATIONS = 2_000
_MOST_SECONDS = 1

Operation = Callable[[], object]
Kept = list[torch.Tensor]


def _take(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda")


def _fragment(count: int, kept: Kept) -> None:
    kept += [_take(1024) for _ in range(2 * count)]
    del kept[::2]
    torch.cuda.synchronize()


def another_stream(count: int, kept: Kept) -> Operation:
    """A request on a second stream"""
    _fragment(count, kept)
    torch.cuda.set_stream(torch.cuda.Stream())
    return lambda: kept.append(_take(1024))


def at_the_limit(count: int, kept: Kept) -> Operation:
    """Four large requests at the limit"""
    _fragment(count, kept)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 50 * _MIB) / total)

    def operation() -> object:  # binpool keeps these sizes apart, so it must move pages both ways
        return len([_take(8 * _MIB) for _ in range(3)]), _take(36 * _MIB)

    return operation


def short_lived_streams(count: int, kept: Kept) -> Operation:
    """A stream for one request, which keeps a result"""

    def operation() -> None:
        _, handle = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
            kept.append([_take(1024), _take(512), _take(4 * _MIB)][1])
        driver.cuStreamSynchronize(handle)
        driver.cuStreamDestroy(handle)

    kept.append(_take(1))
    for _ in range(count):
        operation()
    return operation


def available(count: int, kept: Kept) -> Operation:
    """alloc.available()"""
    _fragment(count, kept)
    return alloc.available


CASES = (another_stream, at_the_limit, short_lived_streams, available)


def microseconds(case: Callable[[int, Kept], Operation], fragments: int) -> float:
    """The mean from the first operation on, so that work which is done once counts too."""
    kept: Kept = []
    operation, done, start = case(fragments, kept), 0, time.thread_time()
    while done < _OPERATIONS and time.thread_time() - start < _MOST_SECONDS:
        for _ in range(20):
            operation()
        done += 20
    return (time.thread_time() - start) / done * 1e6
