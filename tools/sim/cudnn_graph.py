"""A cuDNN graph as the simulator wrote it down (native/sim/descriptors.cpp), and the memory it runs on.

The numbers of attributes and modes are read from cuDNN's header, not shared with `binpool.layers`, so that
a mistake there is not repeated here.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from binpool.alloc.toolchain import torch_build

from .dispatch import NotSimulatedError, host_bytes

_DTYPES = {
    "FLOAT": torch.float32,
    "DOUBLE": torch.float64,
    "HALF": torch.float16,
    "BFLOAT16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOLEAN": torch.bool,
}


@cache
def _enumerations() -> dict[str, dict[int, str]]:
    """For each enumeration of cudnn_graph.h, its members by value."""
    folders = (Path(flag.removeprefix("-isystem")) for flag in torch_build().cuda_include_flags())
    header = next(folder / "cudnn_graph.h" for folder in folders if (folder / "cudnn_graph.h").exists())
    source = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.S)
    found: dict[str, dict[int, str]] = {}
    for body, name in re.findall(r"typedef enum[^{]*\{([^}]*)\}\s*(\w+)", source):
        members, value = found.setdefault(name, {}), -1
        for member, given in re.findall(r"(?:^|,)\s*CUDNN_(\w+)[^=,]*(?:=\s*(\d+))?", body):
            value = int(given) if given else value + 1
            members.setdefault(value, member)
    return found


class Descriptor:
    """Attributes go by the last words of their names: `X` for OPERATION_CONVOLUTION_FORWARD_X."""

    def __init__(self, written: dict[str, Any]) -> None:
        names = _enumerations()
        kind = names["cudnnBackendDescriptorType_t"][written.pop("type")]
        self.kind = kind.removeprefix("BACKEND_").removesuffix("_DESCRIPTOR")
        attributes = names["cudnnBackendAttributeName_t"]
        self._attributes = {attributes[int(number)]: values for number, values in written.items()}

    def all(self, name: str) -> list[Any]:
        matches = [each for each in self._attributes if each.endswith(f"_{name}")]
        return self._attributes[min(matches, key=len)] if matches else []

    def one(self, name: str, otherwise: Any = None) -> Any:
        return next(iter(self.all(name)), otherwise)

    def mode(self, name: str, enumeration: str) -> str:
        return _enumerations()[enumeration][self.one(name)]

    def tensors(self) -> list[Descriptor]:
        values = (value for values in self._attributes.values() for value in values)
        return [value for value in values if isinstance(value, Descriptor) and value.kind == "TENSOR"]


def dtype_of(tensor: Descriptor) -> torch.dtype:
    name = tensor.mode("DATA_TYPE", "cudnnDataType_t").removeprefix("DATA_")
    if name not in _DTYPES or tensor.one("VECTOR_COUNT", 1) != 1:
        raise NotSimulatedError(f"compute mode has no reference for vectorised or {name} tensors")
    return _DTYPES[name]


class Memory:
    """The tensors of one execution. Values are read as float32, or as float64 if they are stored so."""

    def __init__(self, pointers: dict[int, int]) -> None:
        self.pointers = pointers
        self.virtual: dict[int, Tensor] = {}

    def read(self, tensor: Descriptor) -> Tensor:
        if tensor.one("IS_VIRTUAL"):
            values = self.virtual[tensor.one("UNIQUE_ID")]
        elif dtype_of(tensor) is torch.bool and not tensor.one("IS_BY_VALUE"):
            values = _laid_out(tensor, self._bits(tensor))
        else:
            values = self._stored(tensor)
        return values if values.dtype is torch.float64 else values.float()

    def write(self, tensor: Descriptor | None, values: Tensor) -> None:
        if tensor is None:
            return
        if list(values.shape) != tensor.all("DIMENSIONS"):
            raise NotSimulatedError(
                f"the graph gives {list(values.shape)} to a tensor of {tensor.all('DIMENSIONS')}"
            )
        if tensor.one("IS_VIRTUAL"):
            self.virtual[tensor.one("UNIQUE_ID")] = values.to(dtype_of(tensor))
        elif dtype_of(tensor) is torch.bool:
            bits = self._bits(tensor)
            _laid_out(tensor, bits).copy_(values != 0)
            self._bytes(tensor, 1).copy_(torch.from_numpy(numpy.packbits(bits.numpy(), bitorder="little")))
        else:
            self._stored(tensor).copy_(values)

    def _bytes(self, tensor: Descriptor, bits_each: int) -> Tensor:
        sizes, strides = tensor.all("DIMENSIONS"), tensor.all("STRIDES")
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if not (address := self.pointers.get(tensor.one("UNIQUE_ID"))):
            raise NotSimulatedError(f"the variant pack has no pointer for tensor {tensor.one('UNIQUE_ID')}")
        return host_bytes(address, (span * bits_each + 7) // 8)

    def _stored(self, tensor: Descriptor) -> Tensor:
        dtype = dtype_of(tensor)
        return _laid_out(tensor, self._bytes(tensor, 8 * dtype.itemsize).view(dtype))

    def _bits(self, tensor: Descriptor) -> Tensor:
        """Booleans are packed in memory order, lowest bit first."""
        return torch.from_numpy(numpy.unpackbits(self._bytes(tensor, 1).numpy(), bitorder="little"))


def _laid_out(tensor: Descriptor, elements: Tensor) -> Tensor:
    return elements.as_strided(tensor.all("DIMENSIONS"), tensor.all("STRIDES"))
