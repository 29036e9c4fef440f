"""What a pass asks of the device. The process group is torch's fake one, which itself asks next to nothing.

These are dry runs, so the Triton kernels go through the real compiler, and tensors can be huge.
"""

import pytest
import torch
from torch import distributed, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from binpool import alloc, layers
from binpool.layers import SyncBatchNorm
from binpool.layers.sync import kernels, launching
from binpool.tools import sim

pytestmark = pytest.mark.device(simulated=True)

SHAPES = [(4096, 64), (8, 64, 512), (8, 64, 16, 32), (8, 64, 2, 16, 16)]


@pytest.fixture(autouse=True)
def world(request):
    distributed.init_process_group("fake", rank=0, world_size=getattr(request, "param", 3), store=FakeStore())
    yield
    distributed.destroy_process_group()
    assert not launching.triton.failed, "Triton failed, and torch's ops stood in"


def empty(shape, last, dtype=torch.bfloat16):
    if not last:
        return torch.empty(shape, device="cuda", dtype=dtype)
    return torch.empty(shape[0], *shape[2:], shape[1], device="cuda", dtype=dtype).movedim(-1, 1)


def step_of(layer, input, gradient=None):
    gradient = torch.empty_like(input) if gradient is None else gradient

    def step():
        output = layer(input.requires_grad_())
        return output, torch.autograd.grad(output, [input, *layer.parameters()], gradient)[0]

    return step


class Spy(TorchDispatchMode):
    """Notes the first argument of each op that reads or writes at least `size` elements."""

    def __init__(self, size):
        super().__init__()
        self.size, self.seen = size, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        first = args[0] if args else None
        moves_data = not op.is_view and "empty" not in op.name()
        if moves_data and isinstance(first, torch.Tensor) and first.numel() >= self.size:
            self.seen.append((op._opname.removeprefix("batch_norm_"), first))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_four_passes_over_the_data_in_its_own_layout_and_no_copy(shape, last):
    input = empty(shape, last)
    step = step_of(SyncBatchNorm(64, device="cuda"), input)
    with Spy(input.numel()) as spy, alloc.measure() as measured:
        results = step()
    assert [name for name, _ in spy.seen] == ["update_stats", "elemt", "backward_reduce", "backward_elemt"]
    for _, tensor in spy.seen:  # this is torch's own condition for its channels-last kernels
        assert tensor.is_contiguous() and (tensor.stride(1) == 1) == (last or len(shape) == 2)
    assert all(result.stride() == input.stride() for result in results)
    assert measured.peak_bytes < 2.1 * input.nbytes


@pytest.mark.parametrize("last", [False, True])
def test_a_gradient_in_the_other_layout_is_not_copied(last):
    input = empty(SHAPES[3], last)
    step = step_of(SyncBatchNorm(64, device="cuda"), input, empty(SHAPES[3], not last))
    with Spy(input.numel()) as spy, alloc.measure() as measured:
        results = step()
    assert not {"copy_", "clone", "_to_copy"} & {name for name, _ in spy.seen}
    assert all(result.stride() == input.stride() for result in results)
    assert measured.peak_bytes < 2.1 * input.nbytes


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(2**25 + 16, 64), (2**13 + 1, 64, 64, 64)], ids=str)
def test_over_two_billion_elements_are_not_copied(shape, last):
    input = empty(shape, last)
    step = step_of(SyncBatchNorm(64, device="cuda"), input)
    with alloc.measure() as measured:
        results = step()
    assert all(result.stride() == input.stride() for result in results)
    assert measured.peak_bytes < 2.01 * input.nbytes


def test_a_count_that_torchs_kernels_would_overflow_is_refused():
    with pytest.raises(ValueError, match=r"has 2147483648\. Spread the batch"):
        SyncBatchNorm(1, device="cuda")(empty((2**15, 1, 2**16), False))


@pytest.mark.parametrize("world", [1, 3], indirect=True)
@pytest.mark.parametrize("batch", [0, 8])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_the_host_never_waits_and_a_graph_captures_the_step(momentum, batch):
    step = step_of(SyncBatchNorm(6, momentum=momentum, device="cuda"), empty((batch, 6, 4, 4), True))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step(), step()
        with sim.counting() as eager:
            step()
    with torch.cuda.graph(graph, stream=stream), sim.counting() as captured:
        step()
    assert eager.synchronizations == captured.synchronizations == captured.refusals == 0
    assert eager.launches == captured.launches > 0


def test_a_step_is_nine_launches():
    step = step_of(SyncBatchNorm(64, momentum=None, device="cuda"), empty(SHAPES[2], False))
    step()
    with sim.counting() as counted:
        step()
    assert counted.launches == 9


@pytest.mark.parametrize("world", [1500], indirect=True)
def test_the_kernels_compile_for_a_large_world_in_float64():
    layer = SyncBatchNorm(3, device="cuda", dtype=torch.float64)
    step_of(layer, empty((2, 3, 5), True, torch.float64), empty((2, 3, 5), False, torch.float64))()
    for compiled in kernels.merge.device_caches[0][0].values():
        assert "%momentum: f64" in compiled.asm["ttir"] and "%eps: f64" in compiled.asm["ttir"]
    assert kernels.merge.device_caches[0][0] and kernels.input_gradient.device_caches[0][0]


def test_a_machine_that_cannot_run_triton_gets_one_warning_and_no_wait(monkeypatch):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(kernels.merge, "run", no_compiler)
    monkeypatch.setattr(launching.triton, "failed", False)
    input = empty(SHAPES[2], True)
    step = step_of(SyncBatchNorm(64, momentum=None, device="cuda"), input, empty(SHAPES[2], False))
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler"):
        step()
    with sim.counting() as counted:
        results = step()
    assert counted.synchronizations == 0
    assert all(result.stride() == input.stride() for result in results)


@pytest.mark.device(devices=2)
def test_a_rank_makes_no_context_on_another_device():
    """Not over gloo, whose own threads make one on device 0, whichever allocator is installed."""
    torch.cuda.set_device(1)
    model = layers.convert(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), sync=True).cuda()
    for _ in range(3):
        model(empty((4, 8, 6, 6), True, torch.float32)).sum().backward()
    torch.cuda.empty_cache()
    assert alloc.stats().live_bytes > 0
    assert [torch._C._cuda_hasPrimaryContext(device) for device in range(2)] == [False, True]
