"""Awkward data for the tests of `binpool.ops`, and ways to compare and to measure."""

import contextlib
import gc
import types

import pytest
import torch

from binpool import ops

CUDA = pytest.param("cuda", marks=pytest.mark.device(compute=True))
ON_BOTH = pytest.mark.parametrize("device", ["cpu", CUDA])

MOST_LARGE_TENSORS = 10  # of over 1 MiB, that a call holds at once

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
KINDS = ["normal", "equal", "few", "sorted", "reversed", "heavy tail", "periodic", "half equal", "special"]


def data(kind, shape, dtype=torch.float32, seed=0):
    """A CPU tensor. `bits` is any bit pattern at all, and `special` is rich in a dtype's edge cases."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel()
    if kind in ("bits", "special") and dtype != torch.bool:
        values = torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        values = values.view(dtype)
        if kind == "special" and dtype in FLOATS + INTEGERS:
            edges = _edges(dtype)
            picks = edges[torch.randint(len(edges), (count,), generator=generator)]
            values = picks.where(torch.rand(count, generator=generator) < 0.5, values)
        return values.view(shape)
    noise = torch.randn(count, generator=generator)
    values = {
        "equal": lambda: torch.full((count,), 3.0),
        "few": lambda: noise.round(),
        "sorted": lambda: torch.arange(count) - count / 2,
        "reversed": lambda: count / 2 - torch.arange(count),
        "heavy tail": lambda: (noise * 8).exp(),
        "periodic": lambda: torch.arange(count) % 64 * 1000 + noise,
        "half equal": lambda: noise.relu(),
    }.get(kind, lambda: noise)()
    if dtype == torch.bool:
        return (values > 0).view(shape)
    return (
        (values if dtype.is_floating_point else (values * 30).clamp(-1e9, 1e9).long()).to(dtype).view(shape)
    )


def _edges(dtype):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype=dtype)
    limits = torch.finfo(dtype)
    edges = torch.tensor([0, limits.tiny / 4, 1, limits.max, torch.inf, torch.nan], dtype=dtype)
    return torch.cat([edges, -edges])


def strided(tensor, layout):
    """The same values with other strides: `dense`, `transposed` or `gaps`."""
    if layout == "transposed":
        order = list(reversed(range(tensor.ndim)))
        return tensor.permute(order).contiguous().permute(order)
    if layout == "gaps":
        wider = tensor.new_zeros([extent + 1 for extent in tensor.shape[:-1]] + [2 * tensor.shape[-1] + 1])
        view = wider[(*[slice(1, None)] * (tensor.ndim - 1), slice(1, None, 2))]
        return view.copy_(tensor)
    return tensor


def assert_equal(actual, expected):
    """Equal as numbers, NaN included."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(t.cpu().flatten().contiguous().view(torch.uint8) for t in (actual, expected)))


def least_budget(function, *arguments, **keywords):
    """What `function` names when it refuses a budget of nothing."""
    with pytest.raises(ops.BudgetError) as refusal:
        function(*arguments, **keywords, budget=0)
    assert f"budget={refusal.value.least} " in str(refusal.value)
    return refusal.value.least


@contextlib.contextmanager
def peak(device=0):
    """Yield an object whose `bytes`, afterwards, is the most that the block had allocated at once.

    Under torch's allocator that is the bytes asked for. Its rounding depends on what earlier tests left in
    the cache, so it is held to the manual's separate bound here.
    """
    result = types.SimpleNamespace()
    gc.collect()
    if device == "cpu":
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            yield result
        level = result.bytes = 0
        for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
            level += event.nbytes()
            result.bytes = max(result.bytes, level)
        return
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    yield result
    after = torch.cuda.memory_stats(device)

    def rise(name):
        return after[f"{name}.peak"] - before[f"{name}.current"]

    result.bytes = rise("allocated_bytes.all")
    if torch.cuda.get_allocator_backend() == "native":
        rounding, result.bytes = result.bytes - rise("requested_bytes.all"), rise("requested_bytes.all")
        large = rise("allocation.large_pool")
        assert large <= MOST_LARGE_TENSORS and rounding <= (large << 20) + 512 * rise("allocation.all")


def nbytes(results):
    return results.nbytes if isinstance(results, torch.Tensor) else sum(result.nbytes for result in results)
