"""Memory history and snapshots."""

import inspect
import pickle

import pytest
import torch
from torch.cuda import _memory_viz as viewer
from torch.cuda import memory

from binpool import alloc
from support.children import as_under_torch, in_fork
from support.memory import MIB, block

pytestmark = pytest.mark.device(allocator="torch")


def caller(entry):
    return next((frame["name"] for frame in entry.get("frames", ()) if frame["filename"] == __file__), None)


def block_events(snapshot):
    trace = snapshot["device_traces"][0]
    return [(e["action"], e["size"], caller(e)) for e in trace if not e["action"].startswith("segment")]


def weights():
    return block(4 * MIB)


def scratch():
    block(1000)


@pytest.mark.parametrize("options", [{}, {"backing": "malloc"}, {"policy": "cub"}], ids=str)
def test_a_snapshot_tells_the_same_story(options, tmp_path):
    def program():
        memory._record_memory_history(stacks="python")
        kept = weights()
        scratch()
        memory._dump_snapshot(tmp_path / "snapshot.pickle")
        snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
        live = []
        for segment in snapshot["segments"]:
            assert segment["total_size"] == sum(part["size"] for part in segment["blocks"])
            live += [part for part in segment["blocks"] if part["state"] == "active_allocated"]
        assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()
        times = [entry["time_us"] for entry in snapshot["device_traces"][0]]
        assert times == sorted(times)
        assert "total_allocated: 4.0MiB" in viewer.segsum(snapshot)
        assert "4.0MiB" in viewer.trace(snapshot) and "<html>" in viewer.trace_plot(snapshot)
        described = [(b["address"] == kept.data_ptr(), b["requested_size"], caller(b)) for b in live]
        return described, block_events(snapshot)[:4], sorted(snapshot), sorted(snapshot["segments"][0])

    live, events, *_ = as_under_torch(program, **options)
    assert live == [(True, 4 * MIB, "weights")]
    assert [action for action, *_ in events] == ["alloc", "alloc", "free_requested", "free_completed"]


@pytest.mark.parametrize(
    "settings",
    [{"max_entries": 3}, {"context": None}, {"context": "state"}, {"context": "alloc"}, {"enabled": "state"}],
    ids=str,
)
def test_history_settings(settings):
    def program():
        scratch()
        memory._record_memory_history(stacks="python", **settings)
        for _ in range(3):
            scratch()
        events = block_events(memory._snapshot())
        memory._record_memory_history(None)
        scratch()
        return events, memory._snapshot()["device_traces"][0]

    events, afterwards = as_under_torch(program)
    assert events and not afterwards


def test_what_only_newer_torch_offers():
    def program():
        skips = "skip_actions" in inspect.signature(memory._record_memory_history_impl).parameters
        memory._record_memory_history(
            stacks="python", **({"skip_actions": ["free_requested"]} if skips else {})
        )
        getattr(memory, "_set_memory_metadata", str)("phase one")
        kept = weights()
        scratch()
        if hasattr(memory, "_annotate_memory"):
            memory._annotate_memory(kept.data_ptr(), "the weights")
        trace = memory._snapshot()["device_traces"][0]
        return [(e["action"], e.get("user_metadata")) for e in trace if not e["action"].startswith("segment")]

    assert as_under_torch(program)[0][0] == "alloc"


def test_pools_and_out_of_memory_share_one_history():
    def program():
        memory._record_memory_history(stacks="python")
        pool, kept = torch.cuda.MemPool(), [block(MIB)]
        with torch.cuda.use_mem_pool(pool):
            kept.append(block(2 * MIB))
        with pytest.raises(torch.OutOfMemoryError):
            block(1 << 40)
        snapshot = memory._snapshot()
        pools = sorted(segment["segment_pool_id"] == pool.id for segment in snapshot["segments"])
        return sorted(event[:2] for event in block_events(snapshot) if event[1]), pools

    assert as_under_torch(program) == ([("alloc", MIB), ("alloc", 2 * MIB), ("oom", 1 << 40)], [False, True])


@pytest.mark.device(memory="1GiB")
@pytest.mark.parametrize("context", ["all", "alloc"])
def test_entries_their_order_and_their_stacks_are_torchs(context):
    def empty():
        torch.cuda.empty_cache()

    def used_elsewhere(mib, side):  # on one stream: torch takes several in no fixed order
        block(mib * MIB).record_stream(side)

    def program():
        side = torch.cuda.Stream()
        memory._record_memory_history(context=context, stacks="python")
        for mib in (30, 40, 50):
            used_elsewhere(mib, side)
        torch.cuda.synchronize()
        scratch()
        used_elsewhere(60, side)
        empty()
        block(700 * MIB)
        if torch.__version__ < "2.13":  # whose allocator does not make room for a pool's request
            empty()
        pool = torch.cuda.MemPool()
        for size in range(1000, 1020):
            with torch.cuda.use_mem_pool(pool):
                block(size), block(600 * MIB)
            scratch()
        with torch.cuda.use_mem_pool(pool), pytest.raises(torch.OutOfMemoryError):
            block(2000 * MIB)
        kept = weights()
        memory._snapshot()
        snapshot = memory._snapshot()
        returned = [
            e for e in snapshot["device_traces"][0] if e["action"] in ("segment_free", "segment_unmap")
        ]
        events = [event for event in block_events(snapshot) if event[0] != "snapshot"]
        return events, context != "all" or caller(returned[0]), kept.numel()

    events, returned_by, _ = as_under_torch(program)
    assert [size for action, size, _ in events if action == "oom"] == [2000 * MIB]
    assert returned_by in (True, "empty")


def test_a_stretch_of_pages_is_one_entry():
    def program():
        alloc.install()
        memory._record_memory_history(stacks="python")
        block(100 * MIB)
        torch.cuda.empty_cache()
        trace = memory._snapshot()["device_traces"][0]
        return [(e["action"], e["size"]) for e in trace if e["action"].startswith("segment")]

    assert in_fork(program) == [("segment_map", 100 * MIB), ("segment_unmap", 100 * MIB)]
