"""The simulated driver refuses what a real one refuses, and its controls do what they say."""

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal

import pytest
from cuda.bindings import driver as cu

from binpool.alloc import SetupError
from binpool.tools import sim
from binpool.tools.doctor import memory_rules, stream_rules
from binpool.tools.doctor.driver import (
    PAGE,
    context,
    enter,
    grant,
    mapped,
    new_event,
    new_stream,
    ok,
    outcome,
    page_properties,
    read,
    write,
)
from binpool.tools.doctor.findings import Note, Skipped

pytestmark = pytest.mark.device(allocator="torch", simulated=True, devices=2, memory="1GiB")


@pytest.fixture(autouse=True)
def in_context(request):
    if not request.node.name.startswith("test_fresh"):
        enter()


RULES = [rule for rule in memory_rules.CHECKS + stream_rules.CHECKS if rule is not memory_rules.peer_copies]


@pytest.mark.device(simulated=False, memory=None, devices=1)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_rule_holds_on_any_device(rule):
    try:
        rule()
    except (Note, Skipped) as reason:
        assert not sim.active()
        pytest.skip(str(reason))


@pytest.mark.device(simulated=False, memory=None)
def test_peer_copies():
    memory_rules.peer_copies()


def status_of_fork(action):
    if not (child := os.fork()):
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os._exit(action() or 0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_pages_fault_unless_mapped_and_accessible():
    def touching(address):
        return status_of_fork(lambda: ctypes.string_at(address, 1)[0])

    with mapped() as (address, handle):
        assert touching(address) == 0
        assert touching(address + PAGE) == -signal.SIGSEGV
        ok(cu.cuMemMap(address + PAGE, PAGE, 0, handle, 0))
        assert touching(address + PAGE) == -signal.SIGSEGV
        assert outcome(cu.cuMemsetD8(address + PAGE, 0, 1)) == "INVALID_VALUE"
        ok(cu.cuMemUnmap(address, 2 * PAGE))
        assert touching(address) == -signal.SIGSEGV


def test_a_forked_child_is_refused():
    assert status_of_fork(lambda: int(cu.cuMemAlloc(512)[0])) == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    assert status_of_fork(lambda: int(cu.cuInit(0)[0])) == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED


def test_memory_counts_until_its_handle_and_mappings_are_gone():
    before = sim.memory().used
    with mapped() as (address, handle):
        ok(cu.cuMemRelease(handle))
        assert sim.memory().used == before + PAGE
        assert outcome(cu.cuMemMap(address + PAGE, PAGE, 0, handle, 0)) == "INVALID_VALUE"
        assert outcome(cu.cuMemAddressFree(address, 4 * PAGE)) == "INVALID_VALUE"
        assert "still mapped" in sim.last_refusal()
    assert sim.memory().used == before


def test_each_device_has_its_own_capacity():
    sim.set_capacity(sim.memory(1).used + PAGE, device=1)
    sim.reset_peak(1)
    handle = ok(cu.cuMemCreate(PAGE, page_properties(1), 0))
    assert outcome(cu.cuMemCreate(PAGE, page_properties(1), 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemRelease(ok(cu.cuMemCreate(PAGE, page_properties(0), 0))))
    ok(cu.cuMemRelease(handle))
    assert sim.memory(1).peak == sim.memory(1).capacity
    sim.set_capacity("1GiB", device=1)


def test_small_allocations_share_pages_and_keep_their_bounds():
    before = sim.memory().used
    addresses = [int(ok(cu.cuMemAlloc(1000))) for _ in range(2048)]
    assert sim.memory().used == before + PAGE
    assert len(set(addresses)) == 2048 and all(address % 512 == 0 for address in addresses)
    assert outcome(cu.cuMemsetD8(addresses[0], 0, 1001)) == "INVALID_VALUE"
    for address in addresses:
        ok(cu.cuMemFree(address))
    assert sim.memory().used == before


def test_a_plain_copy_between_devices_needs_access_to_mapped_memory():
    enter(1)
    theirs = ok(cu.cuMemAlloc(PAGE))
    with mapped() as (address, _):
        enter(1)
        assert not sim.accessible(address, device=1)
        assert outcome(cu.cuMemcpyDtoDAsync(theirs, address, 8, 0)) == "INVALID_VALUE"
        ok(grant(address, PAGE, device=1))
        ok(cu.cuMemcpyDtoDAsync(theirs, address, 8, 0))
    assert not sim.accessible(int(theirs), device=0)
    enter(0)
    ok(cu.cuCtxEnablePeerAccess(context(1), 0))
    assert sim.accessible(int(theirs), device=0)


def test_handles_are_checked():
    stream, event = new_stream(), new_event()
    enter(1)
    assert outcome(cu.cuEventRecord(event, 0)) == "INVALID_HANDLE"
    ok(cu.cuStreamDestroy(stream))
    assert outcome(cu.cuEventRecord(event, stream)) == "INVALID_HANDLE"
    assert int(new_stream()) == int(stream)
    ok(cu.cuEventDestroy(event))
    assert outcome(cu.cuEventQuery(event)) == "INVALID_HANDLE"


def test_an_event_is_not_ready_at_its_first_query_unless_the_host_waited():
    event, stream = new_event(), new_stream()
    for record in (lambda: cu.cuEventRecord(event, stream), lambda: cu.cuCtxRecordEvent(context(), event)):
        ok(record())
        assert [outcome(cu.cuEventQuery(event)) for _ in range(2)] == ["NOT_READY", "SUCCESS"]
        for wait in (cu.cuCtxSynchronize, sim.drain):
            ok(record())
            wait()
            ok(cu.cuEventQuery(event))


def test_a_hold_lasts_until_released_or_awaited():
    event, stream = new_event(), new_stream()
    with sim.hold(stream) as hold:
        ok(cu.cuEventRecord(event, stream))
        sim.drain()
        assert {outcome(cu.cuEventQuery(event)) for _ in range(5)} == {"NOT_READY"} and hold.running
    ok(cu.cuEventQuery(event))
    hold = sim.hold(stream)
    with sim.counting() as counted:
        ok(cu.cuStreamSynchronize(new_stream()))
        ok(cu.cuCtxSynchronize())
    assert (counted.synchronizations, counted.stalls, hold.running) == (2, 1, False)


def test_waiting_for_an_endless_hold_fails_even_if_the_error_is_swallowed():
    stream = new_stream()
    with sim.hold(stream, endless=True):
        ok(cu.cuStreamSynchronize(new_stream()))
    with pytest.raises(AssertionError, match="Deadlock"), sim.hold(stream, endless=True) as hold:
        assert outcome(cu.cuCtxSynchronize()) == "LAUNCH_TIMEOUT" and hold.running
    ok(cu.cuCtxSynchronize())


def test_the_legacy_stream_orders_only_blocking_streams():
    blocking, free, event = ok(cu.cuStreamCreate(0)), new_stream(), new_event()
    with sim.hold(0):
        for stream, expected in ((blocking, "NOT_READY"), (free, "SUCCESS")):
            ok(cu.cuEventRecord(event, stream))
            cu.cuEventQuery(event)
            assert outcome(cu.cuEventQuery(event)) == expected


@pytest.mark.parametrize("waits", [False, True])
def test_unmapping_under_pending_work_is_counted(waits):
    with sim.counting() as counted, mapped() as (address, _):
        ok(cu.cuMemsetD8Async(address, 0, 8, new_stream()))
        if waits:
            ok(cu.cuCtxSynchronize())
    assert counted.unsafe_unmaps == (0 if waits else 1)


@pytest.mark.parametrize("waits", [False, True])
def test_an_old_mapping_is_in_use_until_the_work_from_before_the_move_is_done(waits):
    with mapped() as (address, handle), sim.counting() as counted:
        stream = new_stream()
        ok(cu.cuMemsetD8Async(address, 0, 8, stream))
        ok(cu.cuMemMap(address + PAGE, PAGE, 0, handle, 0))
        ok(grant(address + PAGE, PAGE))
        if waits:
            ok(cu.cuStreamSynchronize(stream))
        ok(cu.cuMemsetD8Async(address + PAGE, 0, 8, stream))
        ok(cu.cuMemUnmap(address, PAGE))
        ok(cu.cuMemUnmap(address + PAGE, PAGE))  # the newest is in use either way
    assert counted.unsafe_unmaps == (1 if waits else 2)


def test_captured_work_has_no_effect_and_its_events_cannot_be_queried():
    address, event = ok(cu.cuMemAlloc(512)), new_event()
    write(address, b"kept")

    def work(stream):
        ok(cu.cuMemsetD8Async(address, 0, 4, stream))
        ok(cu.cuEventRecord(event, stream))
        return outcome(cu.cuEventQuery(event))

    with sim.counting() as counted:
        ending = stream_rules.during_capture(stream_rules.RELAXED, work)
    assert ending == ("CAPTURED_EVENT", "STREAM_CAPTURE_INVALIDATED")
    assert counted.calls_in_capture["cuEventQuery"] == 1
    assert read(address, 4) == b"kept"


def test_an_injected_failure_hits_the_chosen_calls_and_has_no_effect():
    with (
        sim.memory_log() as log,
        sim.counting() as counted,
        sim.failing("cuMemAlloc", nth=2, times=2, code=2),
    ):
        results = [cu.cuMemAlloc(PAGE) for _ in range(4)]
    assert [outcome(result) for result in results] == ["SUCCESS", "OUT_OF_MEMORY", "OUT_OF_MEMORY", "SUCCESS"]
    assert log == [("alloc", 0, int(results[index][1]), PAGE) for index in (0, 3)]
    assert counted.calls == {"cuMemAlloc": 4}
    with pytest.raises(ValueError, match="no function"), sim.failing("cuMemAloc"):
        pass


def test_an_old_driver_lacks_new_functions():
    def found(version):
        result = cu.cuGetProcAddress(b"cuCtxRecordEvent", version, 0)
        return outcome(result) == "SUCCESS" and bool(int(result[1]))

    assert found(12050) and not found(12040)
    sim.set_driver_version(12040)
    assert ok(cu.cuDriverGetVersion()) == 12040 and not found(12050)
    sim.set_driver_version(0)


def test_a_device_without_virtual_memory_refuses_it():
    properties = page_properties()
    sim.set_attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", 0)
    assert outcome(cu.cuMemCreate(PAGE, properties, 0)) == "NOT_SUPPORTED"
    sim.set_attribute("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", 1)


def test_an_unknown_call_fails():
    with pytest.raises(Exception, match="cuMemAllocPitch"):
        cu.cuMemAllocPitch(16, 16, 4)


def test_configuring_too_late_is_refused():
    with pytest.raises(SetupError, match="after CUDA was initialised"):
        sim.configure(devices=3)


@pytest.mark.device(fresh=True)
def test_fresh_driver_needs_initialising_and_a_released_context_loses_its_memory():
    assert outcome(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    enter()
    ok(cu.cuMemAlloc(PAGE))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert sim.memory().used == 0
    assert outcome(cu.cuMemAlloc(PAGE)) == "CONTEXT_IS_DESTROYED"


def _append_in_other_process(pipe):
    enter()
    handle = cu.CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), pipe.recv(), 64)
    address = int(ok(cu.cuIpcOpenMemHandle(handle, 1)))
    write(address, read(address, 4) + b"pong")
    ok(cu.cuIpcCloseMemHandle(address))


@pytest.mark.device(fresh=True)
def test_fresh_processes_share_bytes_through_legacy_ipc():
    ours, theirs = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=_append_in_other_process, args=(theirs,))
    other.start()
    enter()
    _, address = ok(cu.cuMemAlloc(512)), ok(cu.cuMemAlloc(512))
    write(address, b"ping")
    handle = ok(cu.cuIpcGetMemHandle(address))
    assert outcome(cu.cuIpcOpenMemHandle(handle, 1)) == "INVALID_CONTEXT"
    ours.send(ctypes.string_at(handle.getPtr(), 64))
    other.join()
    assert read(address, 8) == b"pingpong"


@pytest.mark.device(card="rtx4090")
def test_a_consumer_card_has_no_peer_access():
    assert ok(cu.cuDeviceCanAccessPeer(0, 1)) == 0
    assert outcome(cu.cuCtxEnablePeerAccess(context(1), 0)) == "PEER_ACCESS_UNSUPPORTED"
    with mapped() as (address, _):
        assert outcome(grant(address, PAGE, device=1)) == "INVALID_DEVICE"
    memory_rules.peer_copies()
