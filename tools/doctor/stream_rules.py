"""The driver's rules for streams, events and capture. The simulator's own tests run these too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from .driver import (
    context,
    enter,
    in_new_thread,
    keep_busy,
    mapped,
    new_event,
    new_stream,
    ok,
    outcome,
    refused,
)
from .findings import Check, Skipped, expect

Mode = cu.CUstreamCaptureMode
GLOBAL = Mode.CU_STREAM_CAPTURE_MODE_GLOBAL
THREAD_LOCAL = Mode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
RELAXED = Mode.CU_STREAM_CAPTURE_MODE_RELAXED


def ids_are_unique() -> str:
    """A stream's id is never used again, though its handle may be."""
    first = new_stream()
    handle, identity = int(first), ok(cu.cuStreamGetId(first))
    ok(cu.cuStreamDestroy(first))
    second = new_stream()
    expect(ok(cu.cuStreamGetId(second)) == identity, False)
    return "the handle was used again" if int(second) == handle else "the handle was new"


def per_thread_streams() -> None:
    """The per-thread handle names another stream in each thread; 0 is the legacy stream."""

    def identity(handle: int) -> int:
        enter()
        return ok(cu.cuStreamGetId(handle))

    expect(identity(0), identity(cu.CU_STREAM_LEGACY))
    expect(
        identity(cu.CU_STREAM_PER_THREAD) == in_new_thread(lambda: identity(cu.CU_STREAM_PER_THREAD)), False
    )


def events_follow_their_stream() -> None:
    """An event waits for its own stream, and for what that stream waits for, and nothing else."""
    busy, follower, idle = new_stream(), new_stream(), new_stream()
    behind, chained, apart = new_event(), new_event(), new_event()
    keep_busy(busy)
    ok(cu.cuEventRecord(behind, busy))
    ok(cu.cuStreamWaitEvent(follower, behind, 0))
    ok(cu.cuEventRecord(chained, follower))
    ok(cu.cuEventRecord(apart, idle))
    ok(cu.cuEventSynchronize(apart))
    for event in (behind, chained, chained):
        expect(outcome(cu.cuEventQuery(event)), "NOT_READY")
    ok(cu.cuStreamSynchronize(follower))
    ok(cu.cuEventQuery(behind))


def _record_context(event: Any) -> tuple[Any, ...]:
    if ok(cu.cuDriverGetVersion()) < 12050:
        raise Skipped("needs driver 12.5")
    return cu.cuCtxRecordEvent(context(), event)


def context_events() -> None:
    """A context event waits for every stream, even a destroyed one, and blocks none."""
    busy, other, event = new_stream(), new_stream(), new_event()
    keep_busy(busy)
    ok(cu.cuStreamDestroy(busy))
    ok(_record_context(event))
    later = new_event()
    ok(cu.cuEventRecord(later, other))
    ok(cu.cuEventSynchronize(later))
    for _ in range(2):
        expect(outcome(cu.cuEventQuery(event)), "NOT_READY")
    ok(cu.cuEventSynchronize(event))


def during_capture(mode: Any, action: Callable[[Any], Any]) -> tuple[Any, str]:
    """What `action(stream)` returned while the stream was capturing, and how the capture ended."""
    stream = new_stream()
    ok(cu.cuStreamBeginCapture(stream, mode))
    try:
        result = action(stream)
    finally:
        ending = outcome(cu.cuStreamEndCapture(stream))
    return result, ending


def _allocate(_: object = None, mode: Any = GLOBAL) -> str:
    enter()
    before = ok(cu.cuThreadExchangeStreamCaptureMode(mode))
    result = cu.cuMemAlloc(512)
    ok(cu.cuThreadExchangeStreamCaptureMode(before))
    return outcome(result)


BROKEN = ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")
UNHARMED = ("SUCCESS", "SUCCESS")


def allocation_in_capture() -> None:
    """cuMemAlloc breaks a capture, unless the thread or the capture is in relaxed mode."""
    expect(during_capture(GLOBAL, _allocate), BROKEN)
    expect(during_capture(THREAD_LOCAL, _allocate), BROKEN)
    expect(during_capture(RELAXED, _allocate), UNHARMED)
    expect(during_capture(GLOBAL, lambda _: _allocate(mode=RELAXED)), UNHARMED)


def other_threads_in_capture() -> None:
    """Another thread's cuMemAlloc breaks only a global capture."""
    expect(during_capture(GLOBAL, lambda _: in_new_thread(_allocate)), BROKEN)
    expect(during_capture(THREAD_LOCAL, lambda _: in_new_thread(_allocate)), UNHARMED)


def mapping_in_capture() -> None:
    """Pages can be created and mapped while a capture is open."""
    memory = mapped()
    try:
        expect(during_capture(GLOBAL, lambda _: memory.__enter__())[1], "SUCCESS")
    finally:
        memory.__exit__(None, None, None)


def waiting_in_capture() -> None:
    """An event query breaks a global capture, and a wait for the device breaks even a relaxed one."""
    event = new_event()
    ok(cu.cuEventRecord(event, new_stream()))
    expect(during_capture(GLOBAL, lambda _: outcome(cu.cuEventQuery(event))), BROKEN)
    expect(during_capture(RELAXED, lambda _: outcome(cu.cuCtxSynchronize())), BROKEN)
    expect(during_capture(RELAXED, lambda stream: outcome(cu.cuStreamSynchronize(stream))), BROKEN)


def context_event_in_capture() -> None:
    """A context event cannot be recorded while any stream is capturing."""
    event = new_event()
    refused(during_capture(RELAXED, lambda _: _record_context(event))[0])


def forked_captures() -> None:
    """A stream that waits for a captured event joins the capture, and its work must be joined back."""
    side, event, address = new_stream(), new_event(), ok(cu.cuMemAlloc(512))

    def fork(origin: Any, join: bool) -> str:
        ok(cu.cuEventRecord(event, origin))
        ok(cu.cuStreamWaitEvent(side, event, 0))
        ok(cu.cuMemsetD8Async(address, 0, 512, side))
        if join:
            ok(cu.cuEventRecord(event, side))
            ok(cu.cuStreamWaitEvent(origin, event, 0))
        return ok(cu.cuStreamIsCapturing(side)).name.rpartition("_")[2]

    expect(during_capture(GLOBAL, lambda origin: fork(origin, True)), ("ACTIVE", "SUCCESS"))
    expect(during_capture(GLOBAL, lambda origin: fork(origin, False)), ("ACTIVE", "STREAM_CAPTURE_UNJOINED"))


CHECKS: list[Check] = [
    *(ids_are_unique, per_thread_streams, events_follow_their_stream, context_events, allocation_in_capture),
    *(other_threads_in_capture, mapping_in_capture, waiting_in_capture, context_event_in_capture),
    forked_captures,
]
