"""The Triton kernels agree with torch's passes in the tiles that a GPU uses, and compile for real cards."""

import collections

import pytest
import torch

from binpool import ops
from binpool.ops.ordering import partition, radix, torch_passes
from binpool.ops.ordering.keys import DIGITS, Order, bits_of
from binpool.ops.ordering.torch_passes import SHARED_SLOTS
from support.ordering import assert_equal, data

LENGTH = 4500  # five tiles, the last one ragged


@pytest.fixture
def triton_passes(monkeypatch):
    """Several programs, each with several tiles."""
    from binpool.ops.ordering import triton_passes

    monkeypatch.setattr(triton_passes, "_tile_bits", lambda _: triton_passes.GPU_TILE_BITS)
    monkeypatch.setattr(triton_passes, "_programs", lambda _: 4)
    return triton_passes


@pytest.mark.device(compute=True)
@pytest.mark.parametrize("slots", [0, 1, 2, 5, 8, 11])
@pytest.mark.parametrize("order", [Order(torch.float32), Order(torch.int64, True)], ids=["float32", "int64"])
def test_digit_counts(order, slots, triton_passes):
    rows = bits_of(data("special", (LENGTH, 2), order.dtype)).T
    shift = 0 if slots else order.width - 8
    prefixes = (order.keys(rows[:, :slots]).long() >> 8).sort().values if slots else None
    fullest = torch.tensor([[9, 0, 3, 1, 10, 5, 6, 2], [1, 2, 3, 4, 5, 6, 8, 10]])

    def tables(passes, device):
        counts = torch.zeros(2, max(slots, 1) * DIGITS, dtype=torch.int64, device=device)
        nans, first = counts[:, :1].clone(), torch.full_like(counts, 2**62)
        known = prefixes.to(device) if slots else None
        shared = fullest.to(device) if slots > SHARED_SLOTS else None
        passes.count_digits(rows.to(device), order, shift, known, counts, nans, first, 2**33, shared)
        return counts, nans, first

    for actual, expected in zip(tables(triton_passes, "cuda"), tables(torch_passes, "cpu"), strict=True):
        assert_equal(actual, expected)


@pytest.fixture
def crowding(monkeypatch):
    """Lists, for each atomic operation on global memory, the most lanes that met at one address."""
    from triton.runtime.interpreter import interpreter_builder as builder

    crowds, perform = [], builder.create_atomic_rmw

    def watched(operation, pointers, values, mask, *arguments):
        crowds.append(max(collections.Counter(pointers.data[mask.data].tolist()).values(), default=0))
        return perform(operation, pointers, values, mask, *arguments)

    monkeypatch.setattr(builder, "create_atomic_rmw", watched)
    return crowds


@pytest.mark.device(compute=True, simulated=True)
@pytest.mark.parametrize("count", [1, 3, 8, 40])
@pytest.mark.parametrize("distinct", [1, 7])
def test_tied_elements_never_meet_at_a_global_counter(count, distinct, triton_passes, crowding):
    x = (torch.arange(2100) % distinct * 1000.0).repeat(2, 1)
    x[1] = -x[1]
    ranks = range(10, 2100, 2100 // count)[:count]
    values, indices = radix.select(radix.Rows(x.cuda(), 1, Order(x.dtype)), ranks, 1 << 20)
    assert_equal(values, x.sort().values[:, ranks])
    assert_equal(indices, (values.cpu().abs() / 1000).long())
    assert max(crowding) == 1


@pytest.mark.device(compute=True, simulated=True)
def test_of_many_ranks_the_one_with_the_most_ties_is_counted_in_shared_memory(triton_passes, crowding):
    x = torch.cat([torch.full((2000,), 30_000), torch.arange(-50, 50) * 256]).short()
    ranks = [*range(0, 100, 5), 1000]
    values, _ = radix.select(radix.Rows(x.cuda(), 0, Order(x.dtype)), ranks, 1 << 20)
    assert_equal(values[0], x.sort().values[ranks])
    assert max(crowding) == 1


@pytest.mark.device(compute=True)
@pytest.mark.parametrize("kind", ["equal", "bits"])  # a tile in one bucket fills its packed counter
@pytest.mark.parametrize("buckets", [2, 6, 7, 33, 128])
def test_partition(kind, buckets, triton_passes):
    order, row = Order(torch.float32), bits_of(data(kind, (LENGTH,)))
    splitters = order.keys(bits_of(data("bits", (buckets - 1,)))).sort().values
    expected = torch.searchsorted(splitters, order.keys(row), right=True).argsort(stable=True)[:-9]
    row, splitters = row.cuda(), splitters.cuda()
    counts = triton_passes.count_buckets(row, order, splitters, 1 << 20)
    values, indices = torch.zeros_like(row), torch.zeros_like(row, dtype=torch.int64)
    starts = partition._starts(counts)
    triton_passes.scatter_buckets(row, order, splitters, starts, LENGTH - 9, values, indices, 1 << 20)
    assert len(counts) > 1
    assert_equal(indices[:-9], expected)
    assert_equal(values[:-9], row.cpu()[expected])
    assert not values[-9:].any() and not indices[-9:].any()


@pytest.mark.device(compute=True, simulated=True)
def test_positions_and_places_past_32_bits(triton_passes, monkeypatch):
    """Only the last program runs, and memory that is never touched costs the simulator nothing."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def last_program(*_):
        builder.grid_idx = tuple(extent - 1 for extent in builder.grid_dim)

    monkeypatch.setattr(builder, "set_grid_idx", last_program)
    start, order, tail = 2**32, Order(torch.int8), data("bits", (500,), torch.int8)
    row = torch.empty(start + len(tail), dtype=torch.int8, device="cuda")
    row[start:] = tail
    splitters = torch.zeros(1, dtype=torch.int8, device="cuda")
    counts = triton_passes.count_buckets(row, order, splitters, 1 << 20)
    negative = int((tail < 0).sum())
    assert counts[-1].tolist() == [negative, len(tail) - negative]

    values, indices = torch.empty_like(row), torch.empty_like(row, dtype=torch.int64)
    starts = torch.tensor([start, start + negative], device="cuda").repeat(len(counts), 1)
    triton_passes.scatter_buckets(row, order, splitters, starts, len(row), values, indices, 1 << 20)
    expected = (tail >= 0).argsort(stable=True)
    assert_equal(indices[start:], start + expected)
    assert_equal(values[start:], tail[expected])

    counts = torch.zeros(1, DIGITS, dtype=torch.int64, device="cuda")
    first = torch.full_like(counts, 2**62)
    triton_passes.count_digits(row[None], order, 0, None, counts, None, first, 0)
    assert first[0, int(tail[0]) + 128] == start


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("sm_80", marks=pytest.mark.device(card="a100", simulated=True)),
        pytest.param("sm_90", marks=pytest.mark.device(card="h100", simulated=True)),
    ],
)
def test_compiles(target, monkeypatch):
    """A dry run compiles each kernel just as a launch on that card would."""
    import triton

    compiled, run = {}, triton.JITFunction.run

    def watched(kernel, *arguments, **keywords):
        binary = run(kernel, *arguments, **keywords)
        compiled[binary.hash] = binary
        return binary

    monkeypatch.setattr(triton.JITFunction, "run", watched)
    x = torch.empty(1 << 20, device="cuda")
    ops.sort(x, budget="2MiB")
    ops.quantile(x, 0.3)
    ops.argsort(x.double()[::2], descending=True, budget="2MiB")
    ops.kthvalue(torch.empty(2**31 + 1, dtype=torch.uint8, device="cuda"), 5)
    for count in 5, 20:
        radix.select(radix.Rows(x.bfloat16(), 0, Order(torch.bfloat16)), range(count), 1 << 20)
    assert {binary.name for binary in compiled.values()} == {
        "count_digits",
        "count_buckets",
        "scatter_buckets",
    }
    for binary in compiled.values():
        assert f".target {target}" in binary.asm["ptx"]
        assert binary.asm["cubin"].startswith(b"\x7fELF")
