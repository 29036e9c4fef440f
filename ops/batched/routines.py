"""torch's batched factorisations, described so that they can be run a chunk at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from binpool.alloc.torch_private import raise_linalg_error

Tensors = Sequence[torch.Tensor]

NO_FAILURE = torch.iinfo(torch.int64).max
_CODE_BITS = 20  # a status is a row of the matrix
_BYTES_PER_ROW = 48  # pivots, their widened copies, and the diagonal
_BYTES_PER_MATRIX = 96  # status, and the pointer arrays of batched libraries


@dataclass(frozen=True)
class Routine:
    """An operation on operands that share their batch dimensions.

    `call(*operands, out=None)` returns the results and, if `can_fail`, then a status for each matrix.
    Beside its results it holds at most `copies` times its operands.
    """

    name: str
    call: Callable[..., torch.Tensor | Tensors]
    copies: int
    can_fail: bool = False

    def run(self, operands: Tensors, out: Tensors | None = None) -> tuple[Tensors, torch.Tensor | None]:
        """Return the results, which are `out` if it is given, and the status."""
        if out is None:
            results = self.call(*operands)
        else:
            status = [operands[0].new_empty(0, dtype=torch.int32)] * self.can_fail
            results = self.call(*operands, out=out[0] if len(out) + len(status) == 1 else (*out, *status))
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        return (results[:-1], results[-1]) if self.can_fail else (results, None)

    def temporary_bytes(self, operand_bytes: int, rows: int) -> int:
        """For one matrix."""
        return self.copies * operand_bytes + rows * _BYTES_PER_ROW + _BYTES_PER_MATRIX


def compact(tensor: torch.Tensor, batch_dims: int) -> torch.Tensor:
    """Undo `expand` in the batch dimensions, so that a repeated matrix is moved or factorised once."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:batch_dims])]


def first_failure(status: torch.Tensor, batch: Sequence[int], start: int) -> torch.Tensor:
    """One number that holds the lowest failing index and its status, so that failures combine by `min`."""
    codes = status.expand(tuple(batch)).flatten()
    packed = torch.arange(start, start + len(codes), device=codes.device) << _CODE_BITS
    return packed.add_(codes.abs()).masked_fill_(codes == 0, NO_FAILURE).amin()


def failure_index(failure: int) -> int:
    return failure >> _CODE_BITS


def moved_failure(failure: int, index: int) -> int:
    return index << _CODE_BITS | failure % (1 << _CODE_BITS)


def raise_failure(routine: Routine, failure: int, batched: bool) -> None:
    """Raise what torch would for the whole batch."""
    status = torch.tensor(failure % (1 << _CODE_BITS), dtype=torch.int32, device="cpu")
    try:
        raise_linalg_error(status, routine.name)
    except RuntimeError as error:
        place = f"(Batch element {failure_index(failure)}): " if batched else ""
        name, _, cause = str(error).partition(": ")
        raise type(error)(f"{name}: {place}{cause}") from None
