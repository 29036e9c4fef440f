"""`DTensor` support: work on the local shard, and exchange nothing but counts and single results."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .boxes import memory_order


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if one exists
    return module is not None and isinstance(value, module.DTensor)


@dataclass(frozen=True)
class Split:
    """How rows are divided: the process groups that share them, and the position of this process's part."""

    groups: tuple[Any, ...] = ()
    offset: int = 0

    def sum(self, tensor: torch.Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(tensor, dist.ReduceOp.SUM, group)

    def minimum(self, tensor: torch.Tensor) -> None:
        for group in self.groups:
            dist.all_reduce(tensor, dist.ReduceOp.MIN, group)

    def least(self, number: int, device: torch.device) -> int:
        """The smallest of the processes' numbers."""
        if not self.groups:
            return number
        agreed = torch.tensor(number, device=device)
        self.minimum(agreed)
        return int(agreed)

    def localise(self, positions: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return valid positions in this part, of `length` above 0, and which of them are really here."""
        local = positions - self.offset
        clamped = local.clamp(0, length - 1)
        return clamped, clamped == local


WHOLE = Split()


class Layout:
    """Where a DTensor's local shard lies in the whole."""

    def __init__(self, tensor: Any, name: str) -> None:
        from torch.distributed.tensor import Shard

        self.name, self.mesh, self.shape = name, tensor.device_mesh, tuple(tensor.shape)
        self.dims: list[int | None] = []  # for each dimension of the mesh, the tensor's that it shards
        for placement in tensor.placements:
            if type(placement) is not Shard and not placement.is_replicate():
                raise ValueError(
                    f"{name} takes Shard and Replicate placements, not {placement!r}. Redistribute first."
                )
            self.dims.append(placement.dim % tensor.ndim if type(placement) is Shard else None)

    def offset(self, dim: int) -> int:
        """The shard's first index along `dim`. Each mesh dimension in turn cuts as `torch.chunk` does."""
        start, extent = 0, self.shape[dim]
        for mesh_dim in self._sharding({dim}):
            chunk = -(-extent // self.mesh.size(mesh_dim))
            skipped = min(chunk * self.mesh.get_local_rank(mesh_dim), extent)
            start, extent = start + skipped, min(chunk, extent - skipped)
        return start

    def _sharding(self, dims: Collection[int]) -> list[int]:
        return [mesh_dim for mesh_dim, dim in enumerate(self.dims) if dim in dims]

    def split(self, dim: int | None) -> Split:
        """How the rows along `dim` are divided. With None all is one row, in no particular order."""
        mesh_dims = self._sharding(range(len(self.shape)) if dim is None else {dim})
        if not mesh_dims:
            return WHOLE
        groups = tuple(self.mesh.get_group(mesh_dim) for mesh_dim in mesh_dims)
        if dim is not None:
            return Split(groups, self.offset(dim))
        ordinal = 0
        for mesh_dim in mesh_dims:
            ordinal = ordinal * self.mesh.size(mesh_dim) + self.mesh.get_local_rank(mesh_dim)
        return Split(groups, ordinal * torch.Size(self.shape).numel())

    def require_whole(self, dims: Collection[int], what: str) -> None:
        if mesh_dims := self._sharding(dims):
            raise ValueError(
                f"{self.name} needs each {what} on one process, but dimension {self.dims[mesh_dims[0]]} is "
                "sharded. Redistribute the tensor along another dimension first."
            )

    def shard_of(self, tensor: Any) -> torch.Tensor:
        """The part of `tensor` that lies beside this shard. Of a replicated tensor that is a mere slice."""
        if Layout(tensor, self.name).dims != self.dims:
            tensor = tensor.redistribute(self.mesh, _placements(self.dims))
        return tensor.to_local()

    def wrap(
        self, local: torch.Tensor, shape: Sequence[int], dims: Sequence[int | None] | None = None
    ) -> Any:
        """Make a DTensor of `shape` from `local`, sharded along `dims`, or as the input is."""
        from torch.distributed.tensor import DTensor

        placements = _placements(self.dims if dims is None else dims)
        stride = torch.empty_permuted(tuple(shape), memory_order(local), device="meta").stride()
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=stride)


def _placements(dims: Sequence[int | None]) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def refuse_out(out: object, name: str) -> None:
    if out is not None:
        raise TypeError(f"{name} takes no out= with a DTensor.")
