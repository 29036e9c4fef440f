"""Batched linear algebra, a chunk at a time.

Beside the arguments of its namesake in `torch.linalg`, each function takes:

- `budget`: the temporaries allowed on each device. The default is what is free there. The peak on a device is
  the inputs and outputs that it holds + `budget` + 2 MiB, and the workspaces of cuBLAS and cuSOLVER.
- `devices`: who shares the work, equally. The default is the device that holds the input.
- `progress`: True for a bar on stderr, or a function that is called with (matrices done, matrices in all).

Operands, and the entries of `out`, may be numpy arrays. Results are on the device that holds the input.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from ..arguments import unpack_out
from ..budget import Size
from . import arrays
from .arrays import Array
from .batches import Progress
from .call import Call, Devices, check_operand
from .routines import Routine, compact

_NAMED: Any = torch.return_types  # its stubs lack those of torch.linalg


def det(
    A: Array,
    *,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.det`, at a peak of input + output + `budget` + 2 MiB on each device."""
    routine = Routine("linalg.det", torch.linalg.det, copies=2)
    return Call(routine, torch.linalg.det, out, budget, devices, progress).on(A)[0]


def slogdet(
    A: Array,
    *,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.slogdet`, at a peak of input + outputs + `budget` + 2 MiB on each device."""
    routine = Routine("linalg.slogdet", torch.linalg.slogdet, copies=2)
    results = Call(routine, torch.linalg.slogdet, out, budget, devices, progress).on(A)
    return _NAMED.linalg_slogdet(results)


def lu_factor(
    A: Array,
    *,
    pivot: bool = True,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.lu_factor`, at a peak of input + outputs + `budget` + 2 MiB on each device."""
    unchecked = functools.partial(torch.linalg.lu_factor_ex, pivot=pivot)
    routine = Routine("torch.linalg.lu_factor", unchecked, copies=1, can_fail=True)
    native = functools.partial(torch.linalg.lu_factor, pivot=pivot)
    return _NAMED.linalg_lu_factor(Call(routine, native, out, budget, devices, progress).on(A))


def cholesky(
    A: Array,
    *,
    upper: bool = False,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.cholesky`, at a peak of input + output + `budget` + 2 MiB on each device."""
    unchecked = functools.partial(torch.linalg.cholesky_ex, upper=upper)
    routine = Routine("linalg.cholesky", unchecked, copies=1, can_fail=True)
    native = functools.partial(torch.linalg.cholesky, upper=upper)
    return Call(routine, native, out, budget, devices, progress).on(A)[0]


def qr(
    A: Array,
    mode: str = "reduced",
    *,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.qr`, at a peak of input + outputs + `budget` + 2 MiB on each device.

    On a GPU torch makes one library call for each matrix to form Q, so this is as slow on small matrices.
    """
    native = functools.partial(torch.linalg.qr, mode=mode)
    if mode != "r":
        routine = Routine("linalg.qr", native, copies=2)
        return _NAMED.linalg_qr(Call(routine, native, out, budget, devices, progress).on(A))

    def only_r(A: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return native(A, out=None if out is None else (A.new_empty(0), out)).R

    no_q, out = unpack_out(out, 2, A)
    (R,) = Call(Routine("linalg.qr", only_r, copies=2), only_r, out, budget, devices, progress).on(A)
    if no_q is None:
        no_q = torch.empty(0, dtype=arrays.dtype_of(R), device=arrays.device_of(R))
    return _NAMED.linalg_qr((no_q, R))


def solve(
    A: Array,
    B: Array,
    *,
    left: bool = True,
    out: Any = None,
    budget: Size | None = None,
    devices: Devices = None,
    progress: Progress = False,
) -> Any:
    """`torch.linalg.solve`, at a peak of inputs + output + `budget` + 2 MiB on each device."""
    check_operand("linalg.solve", A, 2)
    check_operand("linalg.solve", B, 1)
    vectors = B.ndim == 1 or tuple(B.shape) == tuple(A.shape[:-1])
    if vectors and not left:
        raise RuntimeError(
            "linalg.solve: B cannot be a vector with left=False. Give it the shape [..., 1, n]."
        )
    item_dims = 1 if vectors else 2
    try:
        batch = np.broadcast_shapes(A.shape[:-2], B.shape[:-item_dims])
    except ValueError:
        shapes = f"{tuple(A.shape)} and {tuple(B.shape)}"
        raise RuntimeError(f"linalg.solve: The batches of shapes {shapes} do not broadcast.") from None

    def unchecked(A: torch.Tensor, B: torch.Tensor, out: Any = None) -> Any:
        # With equal ranks torch cannot mistake a chunk of matrices for vectors.
        A = A if A.requires_grad else compact(A, A.ndim - 2)
        if not vectors:
            return torch.linalg.solve_ex(A, B, left=left, out=out)
        X, status = torch.linalg.solve_ex(A, B[..., None], out=out and (out[0][..., None], out[1]))
        return X[..., 0], status

    def native(*_: torch.Tensor, out: Any) -> Any:
        return torch.linalg.solve(A, B, left=left, out=out)

    routine = Routine("torch.linalg.solve", unchecked, copies=3, can_fail=True)
    expanded = (
        arrays.broadcast(A, (*batch, *A.shape[-2:])),
        arrays.broadcast(B, (*batch, *B.shape[-item_dims:])),
    )
    return Call(routine, native, out, budget, devices, progress).on(*expanded)[0]
