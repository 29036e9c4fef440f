"""Compute mode gives the CPU's values, or raises. On a GPU these tests check its references' conventions."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from binpool.tools import sim

pytestmark = pytest.mark.device(allocator="torch", compute=True)
simulated = pytest.mark.device(simulated=True)


@pytest.fixture(autouse=True)
def exact():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_trains_alike(model, x, tolerance=1e-4, autocast=None, wrap=lambda model: model):
    twin = copy.deepcopy(model).cuda()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        found = wrap(twin)(x.cuda())
    expected = model(x)
    if isinstance(found, tuple):
        found, expected = found[0], expected[0]
    gradient = torch.randn_like(expected)
    expected.backward(gradient)
    found.backward(gradient.to(found))
    close = {"atol": tolerance, "rtol": tolerance, "check_device": False, "check_dtype": False}
    assert_close(found, expected, **close)
    assert_close(twin.state_dict(), model.state_dict(), **close)
    assert_close(*([each.grad for each in net.parameters()] for net in (twin, model)), **close)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8)),
        *(nn.ConvTranspose2d(8, 4, 2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(16, 6), nn.BatchNorm1d(6)),
        *(nn.LogSigmoid(), nn.LayerNorm(6), nn.RMSNorm(6), nn.LogSoftmax(1)),
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("autocast", "tolerance"), [(None, 1e-3), (torch.float16, 0.2)])
def test_a_convolutional_network(training, autocast, tolerance):
    assert_trains_alike(convolutional().train(training), torch.randn(16, 3, 8, 8), tolerance, autocast)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_cells(layer):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "binpool simulator: recurrent")
        assert_trains_alike(layer(4, 5), torch.randn(3, 2, 4))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags(mode):
    assert_trains_alike(nn.EmbeddingBag(10, 4, mode=mode, padding_idx=3), torch.randint(10, (6, 4)))


EXPRESSIONS = {
    "mask": lambda x: x[x > 0],
    "masked store": lambda x: x.clone().index_put_((x[:, 0] > 0,), x[0], accumulate=True),
    "nonzero out": lambda x: torch.nonzero(x > 1, out=x.new_empty(0, dtype=torch.int64)),
    "unique": lambda x: (3 * x).long().unique(return_inverse=True, return_counts=True),
    "bincount": lambda x: x.abs().long().flatten().bincount(),
    "repeat": lambda x: x.repeat_interleave(torch.arange(50, device=x.device), 0),
    "sort": lambda x: (*x.sort(0), *x.topk(3), x.median(), x.quantile(0.3)),
    "numbers": lambda x: (x.long() / 2, x.long() % 3, 2 - x, x.half() * 1e-7, (x > 0) * 1),
    "in place on a view": lambda x: x.clone().T[::2].cumsum_(1),
    "conjugate": lambda x: torch.complex(x, x).conj().clone(),
    "factorisations": lambda x: (torch.linalg.cholesky(x.T @ x), torch.linalg.det(x[:4, :4])),
    "empty": lambda x: x[:0].sum(0),
    "equal": lambda x: (x.equal(x), x.equal(-x)),
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_an_expression(expression):
    x = torch.randn(50, 20)
    assert_close(expression(x.cuda()), expression(x), check_device=False)


def test_double_backward():
    x, weight = (
        torch.randn(shape, dtype=torch.float64, device="cuda") for shape in ((1, 1, 3, 3), (1, 1, 2, 2))
    )
    inputs = (x.requires_grad_(), weight.requires_grad_())
    assert torch.autograd.gradgradcheck(lambda *both: functional.conv2d(*both).tanh(), inputs, fast_mode=True)


BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
def test_attention(backend):
    expected = [torch.randn(2, 2, 16, 16).half().float().requires_grad_() for _ in range(3)]
    found = [each.detach().half().cuda().requires_grad_() for each in expected]
    gradient, results = torch.randn(2, 2, 16, 16), []
    for inputs, kernel in ((found, backend), (expected, SDPBackend.MATH)):
        with sdpa_kernel(kernel):
            output = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        results.append([output, *torch.autograd.grad(output, inputs, gradient.to(output))])
    assert_close(*results, atol=1e-2, rtol=1e-2, check_device=False, check_dtype=False)


def test_attention_drops_the_same_weights_in_both_passes():
    q, k = torch.randn(2, 1, 1, 8, 8, device="cuda")
    v = torch.eye(8, device="cuda")[None, None].requires_grad_()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        weights = functional.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    weights.backward(v.detach())
    assert 10 < (weights == 0).sum() < 54
    assert_close(v.grad, weights.mT)


def test_restoring_the_cuda_random_state_repeats_dropout():
    x, host_state, state = torch.ones(200, device="cuda"), torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = functional.dropout(x), functional.dropout(x)
    torch.cuda.set_rng_state(state)
    torch.empty_like(x).normal_(generator=torch.Generator("cuda").manual_seed(1))
    assert first.equal(functional.dropout(x)) and not first.equal(second)
    assert host_state.equal(torch.get_rng_state())


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_optimisers(kind):
    weights = [nn.Parameter(torch.arange(3.0, device=device)) for device in ("cuda", "cpu")]
    for weight, options in zip(weights, ({kind: True}, {}), strict=True):
        optimizer = torch.optim.AdamW([weight], 0.1, **options)
        for _ in range(2):
            weight.square().sum().backward()
            optimizer.step()
    assert_close(*weights, check_device=False)


def test_the_primitives_of_sync_batch_norm_compose_to_batch_norm():
    x, weight, bias = (torch.randn(shape, device="cuda", requires_grad=True) for shape in ((8, 3, 5), 3, 3))
    running, expected_running = ([torch.zeros(3).cuda(), torch.ones(3).cuda()] for _ in range(2))
    expected = functional.batch_norm(x, *expected_running, weight, bias, training=True)
    gradient, counts = torch.randn_like(x), torch.tensor([15, 25], device="cuda")
    with torch.no_grad():
        parts = zip(*(torch.batch_norm_stats(part, 1e-5) for part in x.split([3, 5])), strict=True)
        saved = torch.batch_norm_gather_stats_with_counts(
            x, *map(torch.stack, parts), *running, 0.1, 1e-5, counts.float()
        )
        assert_close(
            [torch.batch_norm_elemt(x, weight, bias, *saved, 1e-5), running], [expected, expected_running]
        )
        *sums, of_weight, of_bias = torch.batch_norm_backward_reduce(
            gradient, x, *saved, weight, True, True, True
        )
        of_x = torch.batch_norm_backward_elemt(gradient, x, *saved, weight, *sums, counts.int())
    assert_close((of_x, of_weight, of_bias), torch.autograd.grad(expected, (x, weight, bias), gradient))


def test_a_triton_kernel_runs_in_place():
    from support.triton_kernel import add_totals

    x, total = torch.arange(16.0, device="cuda"), torch.zeros(1, device="cuda")
    add_totals[(2,)](x, total, 8)
    assert total.item() == 120


def test_cuda_checks_its_arguments():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


@simulated
def test_the_cuda_kernel_still_allocates_and_launches():
    x = torch.randn(1 << 16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    with sim.counting() as counted:
        kept = x.sort()
    assert counted.launches > 1 and counted.synchronizations == 0
    assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() + kept.indices.nbytes


@simulated
def test_what_cannot_be_computed_raises(capfd):
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    assert x.sum() == 8
    with pytest.raises(RuntimeError, match="not supported"):
        graph.replay()
    assert "cannot replay" in capfd.readouterr().err
    sim.preloaded.native().cudaGetLastError()
    with pytest.raises(RuntimeError, match="not supported"):
        torch._C._cuda_sleep(1)  # a launch that no op accounts for
        x + 1
    assert "compiled kernel" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="no reference for aten::cudnn_affine_grid_generator"):
        torch.cudnn_affine_grid_generator(torch.ones(1, 2, 3, device="cuda"), 1, 1, 2, 2)


@pytest.mark.device(devices=2)
def test_data_parallel():
    assert_trains_alike(nn.Linear(4, 3), torch.randn(6, 4), wrap=nn.DataParallel)


@pytest.mark.device(devices=2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64], ids=str)
def test_nccl_sums_round_as_torch_does(dtype):
    values = (torch.randn(2, 5000) * 2.0 ** torch.randint(-26, 17, (5000,))).to(dtype)
    parts = [values[device].cuda(device) for device in range(2)]
    torch.cuda.nccl.all_reduce(parts)
    for part in parts:
        assert_close(part.cpu(), values[0] + values[1], atol=0, rtol=0, equal_nan=True)
