"""torch's statistics, limits and hooks give the same answers under both allocators."""

import pytest
import torch

from support.children import as_under_torch
from support.memory import GIB, KIB, MIB, block

pytestmark = pytest.mark.device(allocator="torch")

EVERY_KIND = pytest.mark.parametrize(
    "options", [{}, {"backing": "malloc"}], ids=lambda options: options.get("backing", "pages")
)


def exact_statistics():
    """Those that follow from the requests alone, not from how memory is cached."""
    kinds = ("allocation.", "active.", "allocated_bytes.", "active_bytes.", "requested_bytes.", "num_ooms")
    return {key: value for key, value in torch.cuda.memory_stats().items() if key.startswith(kinds)}


@EVERY_KIND
def test_memory_stats_and_their_resets(options):
    def program():
        seen = []
        kept = [block(size) for size in (0, 1, 513, MIB, 4 * MIB, 64 * MIB)]
        del kept[2], kept[-1]
        seen.append(exact_statistics())
        torch.cuda.reset_peak_memory_stats()
        block(8 * MIB)
        seen.append(exact_statistics())
        torch.cuda.reset_accumulated_memory_stats()
        del kept[-1]
        seen.append(exact_statistics())
        assert torch.cuda.max_memory_reserved() >= torch.cuda.memory_reserved() >= 64 * MIB
        assert "Allocated memory" in torch.cuda.memory_summary()
        return seen, sorted(torch.cuda.memory_stats())

    seen, _ = as_under_torch(program, **options)
    assert [step["allocated_bytes.all.peak"] for step in seen] == [69 * MIB + 1536, *[13 * MIB + 512] * 2]
    assert seen[2]["allocated_bytes.large_pool.freed"] == 4 * MIB


def test_the_accelerator_interface():
    def program():
        accelerator, kept = torch.accelerator, block(4 * MIB)
        block(32 * MIB)
        seen = [accelerator.memory_allocated(), accelerator.max_memory_allocated()]
        accelerator.reset_peak_memory_stats()
        seen.append(accelerator.max_memory_allocated())
        assert accelerator.memory_reserved() == torch.cuda.memory_reserved() > 0
        del kept
        accelerator.empty_cache()
        return [*seen, accelerator.memory_reserved()]

    assert as_under_torch(program) == [4 * MIB, 36 * MIB, 4 * MIB, 0]


@pytest.mark.parametrize("options", [{}, {"backing": "malloc"}, {"policy": "cub"}], ids=str)
def test_empty_cache_gives_everything_back(options):
    def program():
        before, _ = torch.cuda.mem_get_info()
        kept = [block(size) for size in (1, KIB, MIB, 3 * MIB, GIB)]
        kept[-1].record_stream(torch.cuda.Stream())
        during, _ = torch.cuda.mem_get_info()
        kept.clear()
        torch.cuda.empty_cache()
        return (
            before - during > GIB,
            torch.cuda.memory_reserved(),
            torch.cuda.mem_get_info()[0] - during > GIB,
        )

    assert as_under_torch(program, **options) == (True, 0, True)


def refused(nbytes):
    try:
        block(nbytes)
    except torch.OutOfMemoryError as error:
        return str(error).startswith("CUDA out of memory.")
    return False


@EVERY_KIND
def test_the_memory_fraction(options):
    def program():
        total = torch.cuda.get_device_properties().total_memory
        seen = [torch.cuda.get_per_process_memory_fraction()]
        block(total // 4)  # idle memory counts against the fraction, and must make way
        torch.cuda.set_per_process_memory_fraction(0.5)
        seen += [round(torch.cuda.get_per_process_memory_fraction(), 6)]
        seen += [refused(total * 45 // 100), refused(total * 55 // 100)]
        torch.cuda.set_per_process_memory_fraction(1.0)
        return [*seen, refused(total * 55 // 100)]

    assert as_under_torch(program, **options) == [1.0, 0.5, False, True, False]


def test_raw_allocations():
    def program():
        pointers = [
            torch.cuda.caching_allocator_alloc(4 * MIB, stream=s) for s in (None, torch.cuda.Stream())
        ]
        seen = [torch.cuda.memory_allocated(), torch.cuda.caching_allocator_alloc(0)]
        for pointer in pointers:
            torch.cuda.caching_allocator_delete(pointer)
        return [*seen, torch.cuda.memory_allocated()]

    assert as_under_torch(program) == [8 * MIB, 0, 0]


def test_caching_can_be_turned_off_and_on():
    def program():
        cached = block(MIB)
        torch.cuda.memory.caching_allocator_enable(False)
        free = torch.cuda.mem_get_info()[0]
        direct = block(GIB)
        direct.record_stream(torch.cuda.Stream())
        seen = [torch.cuda.memory_allocated()]
        torch.cuda.memory.caching_allocator_enable(True)
        del direct, cached
        return [*seen, torch.cuda.memory_allocated(), free - torch.cuda.mem_get_info()[0] < GIB // 2]

    assert as_under_torch(program) == [MIB, 0, True]


def test_the_profilers_memory_events():
    def program():
        kept = block(MIB)
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as run:
            block(4 * MIB)
            del kept
            refused(1 << 50)
        events = [event for event in run.profiler.kineto_results.events() if event.name().startswith("[")]
        return [(event.name(), event.nbytes()) for event in events]

    assert as_under_torch(program) == [
        *(("[memory]", change) for change in (4 * MIB, -4 * MIB, -MIB)),
        ("[OutOfMemory]", 0),
    ]


def test_out_of_memory_observers_may_use_the_allocator():
    def program():
        seen = []
        torch.cuda.init()
        torch._C._cuda_attach_out_of_memory_observer(
            lambda device, size, *_: seen.append(
                (device, size, block(KIB).numel(), len(torch.cuda.memory_stats()) > 0)
            )
        )
        return refused(1 << 40), seen, torch.cuda.memory_stats()["num_ooms"]

    assert as_under_torch(program) == (True, [(0, 1 << 40, KIB, True)], 1)


def test_cudnn_benchmark_mode():
    def program():
        torch.backends.cudnn.benchmark = True
        conv = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
        conv(torch.empty(32, 64, 56, 56, device="cuda")).sum().backward()
        return conv.weight.grad.shape, torch.cuda.max_memory_allocated() > 50 * MIB

    assert as_under_torch(program) == ((64, 64, 3, 3), True)


def test_the_stream_sanitizer_hears_of_allocations():
    def program():
        from torch.cuda import _gpu_trace

        seen = []
        torch.cuda.init()
        torch._C._activate_gpu_trace()
        _gpu_trace.register_callback_for_memory_allocation(lambda pointer: seen.append(("new", pointer)))
        _gpu_trace.register_callback_for_memory_deallocation(lambda pointer: seen.append(("gone", pointer)))
        pointer = block(MIB).data_ptr()
        return [(what, address - pointer) for what, address in seen]

    assert as_under_torch(program) == [("new", 0), ("gone", 0)]
