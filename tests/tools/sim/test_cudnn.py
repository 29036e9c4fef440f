"""cuDNN graphs on the simulator: the reference's values, and the checks of pointers and workspaces."""

import itertools
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from binpool.layers import cudnn
from binpool.tools import sim
from binpool.tools.doctor import cudnn_rules
from binpool.tools.doctor.cudnn_rules import convolution_graph, execute, launch, plans_of

pytestmark = pytest.mark.device(allocator="torch", compute=True)
simulated = pytest.mark.device(simulated=True)


@pytest.mark.parametrize(
    "rule", [cudnn_rules.convolutions, cudnn_rules.batch_norm], ids=lambda rule: rule.__name__
)
def test_rule_holds_on_any_device(rule):
    rule()


def by_definition(x, w, groups, stride, dilation):
    """A convolution with padding 1, one tap at a time."""
    x = torch.nn.functional.pad(x, [1, 1] * (x.dim() - 2))
    total = 0
    for tap in itertools.product(*map(range, w.shape[2:])):
        spans = zip(tap, w.shape[2:], x.shape[2:], strict=True)
        window = [slice(at * dilation, size - (taps - 1 - at) * dilation, stride) for at, taps, size in spans]
        taken, weights = (
            x[(..., *window)].unflatten(1, (groups, -1)),
            w[(..., *tap)].unflatten(0, (groups, -1)),
        )
        total = total + torch.einsum("ngi...,goi->ngo...", taken, weights).flatten(1, 2)
    return total


@pytest.mark.parametrize(("rank", "groups", "stride", "dilation"), [(2, 2, 2, 1), (2, 1, 1, 2), (3, 4, 2, 1)])
def test_each_pass_of_a_convolution_follows_its_definition(rank, groups, stride, dilation):
    shapes = ((2, 8, *[6] * rank), (4, 8 // groups, *[3] * rank))
    x, w = (torch.randint(-3, 4, shape).float().requires_grad_() for shape in shapes)
    y = by_definition(x, w, groups, stride, dilation)
    gradient = torch.randint_like(y, -3, 4)
    for index, expected in enumerate([*torch.autograd.grad(y, (x, w), gradient), y]):
        tensors = [each.detach().cuda() for each in (x, w, gradient)]
        tensors[index].fill_(torch.nan)
        graph = convolution_graph("xwy"[index], tensors, stride, dilation)
        launch(graph, plans_of(graph, 1)[0], tensors)
        assert_close(tensors[index].cpu(), expected, atol=1e-2, rtol=0)


@pytest.fixture
def hungry():
    """A plan that needs a workspace, as a function of pointers; then its workspace and operands."""
    tensors = [torch.randn(shape, device="cuda") for shape in ((2, 16, 8, 8), (16, 16, 3, 3), (2, 16, 8, 8))]
    graph = convolution_graph("y", tensors)
    plan = next(plan for plan in plans_of(graph, 20) if plan.workspace_bytes > 1024 and not plan.compiled)
    workspace = torch.zeros(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    return partial(execute, graph, plan), workspace, *tensors


def pointers(*tensors):
    return [tensor.data_ptr() for tensor in tensors]


@simulated
def test_a_workspace_is_written_to_its_end(hungry):
    run, workspace, *operands = hungry
    with sim.counting() as counted:
        run(workspace.data_ptr(), pointers(*operands))
    assert counted.computed_graphs == 1 and workspace[-1] == 255


@simulated
def test_bad_pointers_are_refused(hungry):
    run, on_host = hungry[0], hungry[2].cpu()
    workspace, x, w, y = pointers(*hungry[1:])
    ends = (each["address"] + each["total_size"] for each in torch.cuda.memory_snapshot())
    last_bytes = min(end for end in ends if end > x) - 256
    for scratch, operands, reason in (
        (0, (x, w, y), "needs a workspace"),
        (last_bytes, (x, w, y), "inside one allocation"),
        (workspace, (x + 4, w, y), "less aligned"),
        (workspace, (on_host.data_ptr(), w, y), "not mapped"),
        (workspace, (x, w, last_bytes), "inside one allocation"),
    ):
        with pytest.raises(cudnn.CudnnError):
            run(scratch, operands)
        assert reason in sim.last_refusal()


@simulated
def test_the_reference_believes_the_descriptors_not_the_tensors(hungry):
    run, workspace, x, w, y = hungry
    reordered = x.contiguous(memory_format=torch.channels_last)
    run(workspace.data_ptr(), pointers(reordered, w, y))
    misread = x.permute(0, 2, 3, 1).reshape(x.shape)
    assert_close(y, torch.nn.functional.conv2d(misread, w, padding=1))
