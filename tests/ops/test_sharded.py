"""DTensors, across real gloo processes. Each runs every check, since starting them is the slow part."""

import contextlib
import datetime
import multiprocessing
import os
import traceback

import pytest
import torch
import torch.distributed as dist

from binpool import ops
from support.ordering import assert_equal, data


@contextlib.contextmanager
def only_small_reductions(largest):
    """Fails if the block uses any collective but an all-reduce of at most `largest` elements."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        yield
    for event in profile.kineto_results.events():
        if event.name().startswith("gloo:"):
            assert event.name() == "gloo:all_reduce"
            assert torch.Size(event.shapes()[0]).numel() <= largest


def shard(tensor, mesh, *dims):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def assert_is(actual, expected, mesh, *dims):
    """`actual` is `expected`, sharded along `dims`."""
    expected = shard(expected, mesh, *dims)
    assert (actual.placements, actual.shape) == (expected.placements, expected.shape)
    torch.testing.assert_close(actual.to_local(), expected.to_local(), equal_nan=True)


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else results


def check_linear_algebra(mesh):
    for count in (7, 2):  # uneven shards, and an empty one
        A = data("normal", (count, 4, 4), torch.float64)
        A = A @ A.mT + torch.eye(4)
        for name in ("det", "slogdet", "lu_factor", "cholesky", "qr", "solve"):
            operands = [A, A[..., 0]][: 1 + (name == "solve")]
            with only_small_reductions(1):
                actual = getattr(ops, name)(*(shard(operand, mesh, 0) for operand in operands), budget=2500)
            for ours, theirs in zip(
                listed(actual), listed(getattr(torch.linalg, name)(*operands)), strict=True
            ):
                assert_is(ours, theirs, mesh, 0)
    with only_small_reductions(1):
        actual = ops.solve(shard(A, mesh, 0), shard(A[0, :, :3], mesh, None))
    assert_is(actual, torch.linalg.solve(A, A[0, :, :3]), mesh, 0)
    sharded = shard(A, mesh, 0).requires_grad_()
    ops.det(sharded).to_local().sum().backward()
    assert_is(sharded.grad, A.det()[:, None, None] * A.inverse().mT, mesh, 0)


def check_failures(mesh):
    A = torch.eye(3).repeat(2, 7, 1, 1)
    A[1, 1] = A[0, 5] = 0
    with pytest.raises(torch.linalg.LinAlgError, match=r"\(Batch element 5\)"):
        ops.cholesky(shard(A, mesh, 1))
    with pytest.raises(ValueError, match="each matrix on one process"):
        ops.det(shard(A, mesh, 2))
    with pytest.raises(ValueError, match="each row on one process"):
        ops.sort(shard(A, mesh, 1), 1)
    with pytest.raises(TypeError, match="Make both DTensors"):
        ops.solve(shard(A, mesh, 1), A)


def check_selection(mesh):
    x = data("normal", (2, 5000))
    x[1, 4000] = torch.nan
    for whole, dim in ((x, 1), (x[:, :2], 1), (x[:, 3990:4010], 0)):
        split, result = shard(whole, mesh, dim), None if dim else 0
        with only_small_reductions(2 * 4 * 256):
            # The budgets differ, as free memory would.
            budget = 20_000 + 30_000 * dist.get_rank()
            kth, middle = ops.kthvalue(split, 2, budget=budget), ops.median(split, 1, True)
            quantiles = ops.quantile(split, torch.tensor([0.3, 0.9], device=mesh.device_type), 1)
        for ours, theirs in zip((*kth, *middle), (*whole.kthvalue(2), *whole.median(1, True)), strict=True):
            assert_is(ours, theirs, mesh, result)
        assert_is(quantiles, whole.quantile(torch.tensor([0.3, 0.9]), 1), mesh, None if dim else 1)
    assert_is(ops.sort(shard(x, mesh, 1), 0, budget=20_000).indices, x.argsort(0), mesh, 1)
    assert_is(ops.topk(shard(x, mesh, 0), 3).values, x.topk(3).values, mesh, 0)


def check_selection_gradients(mesh):
    x = data("normal", (10, 3))
    for call, whole in [
        (lambda library, x: library.kthvalue(x, 4, 0).values, x),
        (lambda library, x: library.quantile(x, 0.4), x),
        (lambda library, x: library.median(x), x.round()),
    ]:
        whole, split = whole.clone().requires_grad_(), shard(whole, mesh, 0).requires_grad_()
        expected, actual = call(torch, whole), call(ops, split)
        assert_is(actual, expected, mesh, None)
        expected.sum().backward()
        actual.to_local().sum().backward()
        assert_is(split.grad, whole.grad, mesh, 0)


def check_two_dimensional_mesh(mesh):
    x = data("normal", (5, 101))
    for dims, result in (((0, 1), (0, None)), ((1, 1), (None, None)), ((None, 1), (None, None))):
        split = shard(x, mesh, *dims)
        for ours, theirs in zip(ops.kthvalue(split, 90), x.kthvalue(90), strict=True):
            assert_is(ours, theirs, mesh, *result)
        assert_equal(ops.median(split).to_local(), x.median())


def check_on_a_gpu(mesh):
    x = data("normal", (301,), torch.bfloat16)
    assert_is(ops.median(shard(x, mesh, 0)), x.median(), mesh, None)
    A = torch.eye(3).repeat(5, 1, 1)
    assert_is(ops.cholesky(shard(A * 4, mesh, 0)), A * 2, mesh, 0)


def member(rank, shape, device, store, checks, errors):
    from torch.distributed.device_mesh import init_device_mesh

    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        size, timeout = torch.Size(shape).numel(), datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store.as_uri(), timeout, size, rank)
        if device == "cuda":
            torch.cuda.set_device(0)
        mesh = init_device_mesh(device, shape, backend_override=dict.fromkeys(range(len(shape)), "gloo"))
        for check in checks:
            check(mesh)
        dist.barrier()
        errors.put(None)
    except BaseException:
        errors.put(traceback.format_exc())


def run(shape, device, store, *checks):
    import torch._dynamo  # slow imports: once, before the forks
    import torch.distributed.tensor

    context = multiprocessing.get_context("fork")
    errors = context.Queue()
    members = [
        context.Process(target=member, args=(rank, shape, device, store, checks, errors))
        for rank in range(torch.Size(shape).numel())
    ]
    for process in members:
        process.start()
    try:
        for _ in members:
            if error := errors.get(timeout=300):
                pytest.fail(error, pytrace=False)
    finally:
        for process in members:
            process.kill()
            process.join()


def test_three_processes(tmp_path):
    checks = check_linear_algebra, check_failures, check_selection, check_selection_gradients
    run((3,), "cpu", tmp_path / "store", *checks)


@pytest.mark.device(compute=True)
def test_two_processes_on_a_gpu(tmp_path):
    run((2,), "cuda", tmp_path / "store", check_on_a_gpu)


def test_two_by_two_processes(tmp_path):
    run((2, 2), "cpu", tmp_path / "store", check_two_dimensional_mesh)
