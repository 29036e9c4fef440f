import pytest
import torch
from torch.utils.checkpoint import checkpoint

from binpool import ops


@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        (lambda x: ops.sort(x, indices=False, budget="400KiB"), (200_000,)),
        (lambda x: ops.median(x, budget="64KiB"), (200_000,)),
        (lambda x: ops.det(x, budget="64KiB"), (2000, 10, 10)),
    ],
    ids=["sort", "median", "det"],
)
def test_a_leafs_hooks_run(operation, shape):
    leaf, called = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_(), []
    leaf.register_hook(called.append)
    checkpoint(operation, leaf, use_reentrant=False).sum().backward()
    assert len(called) == 1 and torch.equal(called[0], leaf.grad)
