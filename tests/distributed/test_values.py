"""SyncBatchNorm's numbers, in real processes over gloo and, given GPUs, over NCCL."""

import pytest
import torch
from torch import distributed

from binpool.layers import SyncBatchNorm
from binpool.tools import sim
from support.layer_checks import distance
from support.sync_cases import CASES, Case, check
from support.worlds import World

DEVICES = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture(scope="module", params=[2, 4], ids="{} ranks".format)
def world(request):
    with World(request.param) as made:
        yield made


@DEVICES
@pytest.mark.parametrize("name", CASES)
def test_matches_one_batch_norm_over_the_joined_batch(world, name, device):
    world.run(check, CASES[name], device)


def in_subgroups(device):
    """Even and odd ranks apart: groups of two, or of one."""
    ranks = range(distributed.get_world_size())
    groups = [distributed.new_group(list(ranks[start::2])) for start in (0, 1)]
    parity = distributed.get_rank() % 2
    check(Case(centre=5.0 * parity, batches=(2 + parity, 4)), device, groups[parity])


@DEVICES
def test_process_groups_keep_apart(world, device):
    world.run(in_subgroups, device)


def with_a_large_count(device):
    """Rank 0 has an odd count past 2**24, and each other rank three values. The answer has a closed form."""
    rank, size = distributed.get_rank(), distributed.get_world_size()
    many, few = 2**24 + 1, 3 * (size - 1)
    total, spike = many + few, 4096.0
    input = torch.full((1, 1, 3 if rank else many), spike if rank else 0.0, device=device, requires_grad=True)
    layer = SyncBatchNorm(1, momentum=1.0, affine=False, device=device)
    output = layer(input)
    counts = output.grad_fn.saved_tensors[-1]
    assert counts.tolist() == [many] + [3] * (size - 1)
    mean, variance = spike * few / total, spike**2 * few * many / total**2
    inverse = (variance + layer.eps) ** -0.5
    (gradient,) = torch.autograd.grad(output, input, torch.full_like(output, float(rank > 0)))
    centred = (spike if rank else 0) - mean
    slope = few * (spike - mean) / total * inverse**2
    assert layer.running_mean.item() == pytest.approx(mean, rel=2e-7)
    assert layer.running_var.item() == pytest.approx(variance * total / (total - 1), rel=2e-7)
    assert output[0, 0, -1].item() == pytest.approx(centred * inverse, rel=1e-6)
    expected = ((rank > 0) - few / total - centred * slope) * inverse
    assert gradient[0, 0, -1].item() == pytest.approx(expected, abs=1e-6 * (1 if rank else few / total))


@DEVICES
def test_counts_past_float32_are_exact(world, device):
    world.run(with_a_large_count, device)


def with_too_few_values(device, total):
    layer = SyncBatchNorm(3, device=device)
    batch = total if distributed.get_rank() == 1 else 0
    input = torch.full((batch, 3), 5.0, device=device, requires_grad=True)
    output = layer(input)
    output.sum().backward()
    assert output.shape == input.grad.shape == (batch, 3)
    assert not output.any() and not input.grad.any() and not layer.weight.grad.any()
    assert layer.bias.grad.tolist() == [batch] * 3
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)


@DEVICES
@pytest.mark.parametrize("total", [0, 1])
def test_a_joined_batch_without_a_variance_leaves_the_running_statistics(world, device, total):
    world.run(with_too_few_values, device, total)


def with_a_constant_and_a_nan(device):
    input = torch.randn(4, 3, 5, generator=torch.Generator().manual_seed(distributed.get_rank()))
    input[:, 0] = 1e4
    input[0, 1, 0] = float("nan") if distributed.get_rank() == 1 else 0
    layer = SyncBatchNorm(3, device=device)
    output = layer(input.to(device))
    assert not output[:, 0].any() and output[:, 1].isnan().all() and output[:, 2].isfinite().all()
    assert distance(layer.running_var[0], torch.tensor(0.9)) < 1e-6
    return layer.running_mean[2].item(), layer.running_var[2].item()


@DEVICES
def test_channels_do_not_disturb_each_other_and_ranks_agree_to_the_bit(world, device):
    assert len(set(world.run(with_a_constant_and_a_nan, device))) == 1


def replayed_from_a_graph():
    layer = SyncBatchNorm(8, momentum=None, device="cuda")
    eager = SyncBatchNorm(8, momentum=None, device="cuda")
    input = torch.zeros(4, 8, 5, 5, device="cuda").to(memory_format=torch.channels_last).requires_grad_()

    def step(layer):
        output = layer(input)
        return output.detach(), *torch.autograd.grad(output.pow(3).sum(), [input, layer.weight])

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layer)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer)
    layer.reset_running_stats()
    torch.manual_seed(distributed.get_rank())
    for _ in range(3):
        input.data.normal_(distributed.get_rank())
        graph.replay()
        torch.testing.assert_close([*captured, *layer.buffers()], [*step(eager), *eager.buffers()])


@pytest.mark.gpu
def test_over_nccl():
    if sim.gpu_count() < 2:
        pytest.skip("needs two GPUs")
    with World(min(sim.gpu_count(), 4), "nccl") as world:
        for case in CASES.values():
            world.run(check, case, "cuda")
        world.run(in_subgroups, "cuda")
        world.run(with_a_large_count, "cuda")
        world.run(replayed_from_a_graph)
