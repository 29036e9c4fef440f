"""`sort`, `argsort` and `topk` give torch's results under budgets that torch's would not fit."""

import random

import pytest
import torch
from torch.autograd import forward_ad

from binpool import ops
from binpool.ops.ordering import partition
from support.ordering import (
    FLOATS,
    INTEGERS,
    KINDS,
    ON_BOTH,
    assert_equal,
    assert_same_bits,
    data,
    least_budget,
    strided,
)

pytestmark = ON_BOTH


def check_sort(x, device, budget, dim=-1, descending=False, layout="dense"):
    expected = torch.sort(x, dim=dim, descending=descending, stable=True)
    actual = ops.sort(strided(x.to(device), layout), dim, descending, stable=True, budget=budget)
    assert isinstance(actual, torch.return_types.sort)
    assert_equal(actual.indices, expected.indices)
    assert_same_bits(actual.values, expected.values)


def check_topk(x, device, budget, k, dim=-1, largest=True, ordered=True, layout="dense"):
    actual = ops.topk(strided(x.to(device), layout), k, dim, largest, ordered, budget=budget)
    values, indices = actual.values.cpu(), actual.indices.cpu()
    in_order = values if ordered else values.sort(dim, descending=largest).values
    assert_equal(in_order, torch.topk(x, k, dim, largest).values)
    assert_equal(x.gather(dim, indices), values)
    assert (indices.sort(dim).values.diff(dim=dim) > 0).all()


@pytest.mark.parametrize("kind", KINDS)
def test_any_data(device, kind):
    x = data(kind, (16_000,))
    check_sort(x, device, x.nbytes // 2, descending=kind in KINDS[::2])
    check_topk(x, device, x.nbytes // 2, len(x) // 2, largest=kind in KINDS[::2])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, torch.bool, torch.uint16, torch.uint32, torch.uint64])
def test_every_dtype_with_its_edge_cases(device, dtype, descending):
    x = data("special", (3000,), dtype)
    check_sort(x, device, 12_000, descending=descending)
    if dtype in FLOATS + INTEGERS:
        check_topk(x, device, 12_000, 2000, largest=descending)


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_layouts_and_budgets(device, seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 2) for _ in range(rng.randint(0, 2))]
    dim = rng.randint(0, len(shape))
    shape.insert(dim, rng.randint(1000, 3000))
    x = data(rng.choice(KINDS), shape, rng.choice(FLOATS + INTEGERS), seed)
    layout, flag = rng.choice(["dense", "transposed", "gaps"]), rng.random() < 0.5
    budget = rng.randint(9000, 20_000)
    check_sort(x, device, budget, dim - rng.choice([0, x.ndim]), flag, layout)
    check_topk(x, device, budget, rng.randint(1, shape[dim]), dim, flag, rng.random() < 0.5, layout)


@pytest.mark.parametrize("layout", ["dense", "transposed", "gaps"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_many_short_rows(device, dim, layout):
    x = data("few", (11, 30, 17))
    check_sort(x, device, 9000, dim, True, layout)
    check_topk(x, device, 9000, 5, dim, layout=layout)


@pytest.mark.parametrize("k", [1, 2, 4999, 5000])
@pytest.mark.parametrize("ordered", [False, True])
def test_topk_at_the_ends(device, k, ordered):
    check_topk(data("normal", (5000,)), device, 10_000, k, ordered=ordered)


def test_values_alone_and_indices_alone(device):
    x = data("special", (2, 4000))
    expected = torch.sort(x, descending=True, stable=True)
    assert_same_bits(ops.sort(x.to(device), -1, True, True, indices=False, budget=8000), expected.values)
    assert_equal(ops.argsort(x.to(device), descending=True, stable=True, budget=8000), expected.indices)


def test_expanded_and_negated_views(device):
    x = data("normal", (1, 3000)).to(device)
    assert_equal(ops.sort(x.expand(2, -1), budget=6000).values, x.expand(2, -1).sort().values)
    assert_equal(ops.argsort(x[0, :1].expand(3000), stable=True, budget=6000), torch.arange(3000))
    assert_equal(ops.sort(torch._neg_view(x), budget=6000).values, (-x).sort().values)


def test_the_least_budget_works_and_one_byte_less_does_not(device):
    x = data("normal", (8000,))
    least = least_budget(ops.sort, x.to(device))
    check_sort(x, device, least)
    with pytest.raises(ops.BudgetError, match=f"at least {least} bytes"):
        ops.sort(x.to(device), budget=least - 1)
    check_topk(x, device, least_budget(ops.topk, x.to(device), 5000), 5000)


def test_an_unlucky_sample_costs_a_pass_and_no_memory(device, monkeypatch):
    sample, sort_bucket, sizes, seeds = partition._sample, partition._sort_bucket, [], []

    def unlucky(row, order, size, seed):
        seeds.append(seed)
        return sample(row[:100] if seed == 0 else row, order, size, seed)

    def watched(row, order, values, indices):
        sizes.append(len(values))
        sort_bucket(row, order, values, indices)

    monkeypatch.setattr(partition, "_sample", unlucky)
    monkeypatch.setattr(partition, "_sort_bucket", watched)
    check_sort(data("sorted", (10_000,)), device, 40_000)
    assert seeds == [0, 1]
    assert max(sizes) * 32 <= 40_000


def test_torch_does_it_when_it_fits(device, monkeypatch):
    monkeypatch.setattr(
        "binpool.ops.ordering.sorting._SortCall.run", lambda _: pytest.fail("torch's would have fitted")
    )
    x = data("normal", (100_000,))
    for budget in (None, "1GiB"):
        check_sort(x, device, budget)
        check_topk(x, device, budget, 1000)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_empty_and_scalar(device, shape):
    x = torch.zeros(shape, device=device)
    assert_equal(ops.sort(x, budget=0).indices, torch.sort(x).indices)
    assert_equal(ops.sort(x, indices=False, budget=0), x)
    assert_equal(ops.argsort(x, budget=0), torch.argsort(x))
    assert_equal(ops.topk(x, 0, budget=0).values, torch.topk(x, 0).values)


def test_out(device):
    x = data("normal", (2, 3000)).to(device)
    out = (torch.empty(0, device=device), torch.empty(3000, 2, dtype=torch.int64, device=device).T)
    result = ops.sort(x, out=out, budget=9000)
    assert result.values is out[0] and result.indices is out[1]
    assert_equal(out[1], x.argsort(stable=True))
    for budget in (9000, None):
        values = torch.empty_like(x)
        assert ops.sort(x, out=values, indices=False, budget=budget) is values
        assert_equal(values, out[0])
    before = x.clone()
    with pytest.raises(ValueError, match="shares memory with the input"):
        ops.sort(x, out=(x, out[1]), budget=9000)
    with pytest.raises(RuntimeError, match=r"out tensor of torch\.int64"):
        ops.sort(x, out=(out[0], out[1].int()), budget=9000)
    assert_equal(x, before)


def test_inference_tensors(device):
    with torch.inference_mode():
        x = data("normal", (2000,)).to(device)
        out = ops.sort(x, out=torch.empty_like(x), indices=False, budget=6000)
    assert_equal(ops.sort(x, indices=False, budget=6000), out)
    assert_equal(out, x.sort().values)


def test_bad_arguments(device):
    x = torch.zeros(5000, device=device)
    with pytest.raises(IndexError, match="Dimension out of range"):
        ops.sort(x, 1, budget=9000)
    with pytest.raises(RuntimeError, match="out of range"):
        ops.topk(x, 5001, budget=9000)
    with pytest.raises(RuntimeError, match="bool"):
        ops.topk(x.bool(), 5, budget=9000)
    with pytest.raises(ValueError, match="budget='lots' is not a size"):
        ops.sort(x, budget="lots")
    with pytest.raises(TypeError, match="Tensor"):
        ops.sort([3, 1, 2])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.sort(x, 0, True, True, budget=9000)[0], lambda x: x.sort(dim=0, descending=True)[0]),
        (lambda x: ops.sort(x, 0, indices=False, budget=9000), lambda x: x.sort(0)[0]),
        (lambda x: ops.topk(x, 900, 0, budget=9000)[0], lambda x: x.topk(900, 0)[0]),
    ],
    ids=["sort", "values", "topk"],
)
def test_derivatives(device, ours, theirs):
    def derivatives(function):
        x = data("normal", (1500, 2), torch.float64).to(device).requires_grad_()
        y = function(x)
        weights = data("normal", y.shape, torch.float64, seed=1).to(device)
        (first,) = torch.autograd.grad((y.square() * weights).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), x)
        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), second))).tangent
        return first, second, forward

    torch.testing.assert_close(derivatives(ours), derivatives(theirs))
