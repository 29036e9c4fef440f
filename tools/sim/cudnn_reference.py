"""Evaluates a cuDNN backend graph from its descriptors and raw pointers, as cuDNN documents it.

Two things the documents leave open are assumed, and `binpool doctor` checks them on a GPU: the running
variance is the unbiased one, and booleans are packed lowest bit first.
"""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .cudnn_graph import Descriptor, Memory
from .dispatch import NotSimulatedError, host_only
from .preloaded import native


def _convolution(op: Descriptor, memory: Memory) -> None:
    direction = op.kind.removeprefix("OPERATION_CONVOLUTION_")
    names = {
        "FORWARD": ("X", "W", "Y"),
        "BACKWARD_DATA": ("DX", "W", "DY"),
        "BACKWARD_FILTER": ("X", "DW", "DY"),
    }
    x, weight, y = (op.one(name) for name in names[direction])
    how = op.one("CONV_DESC")
    before, after = how.all("PRE_PADDINGS"), how.all("POST_PADDINGS")
    spatial = list(range(2, 2 + len(before)))
    flipped = spatial if how.mode("CONV_MODE", "cudnnConvolutionMode_t") == "CONVOLUTION" else []
    borders = [size for pair in zip(reversed(before), reversed(after), strict=True) for size in pair]
    groups = x.all("DIMENSIONS")[1] // weight.all("DIMENSIONS")[1]
    none = [0] * len(before)
    geometry = (how.all("FILTER_STRIDES"), none, how.all("DILATIONS"), False, none, groups)
    # A gradient's own memory stands in for the operand whose shape alone is needed.
    padded, kernel = pad(memory.read(x), borders), memory.read(weight).flip(flipped)
    if direction == "FORWARD":
        target, result = y, torch.convolution(padded, kernel, None, *geometry)
    else:
        wanted = [direction == "BACKWARD_DATA", direction == "BACKWARD_FILTER", False]
        of_x, of_weight, _ = torch.ops.aten.convolution_backward(
            memory.read(y), padded, kernel, None, *geometry, wanted
        )
        target, result = (
            (x, pad(of_x, [-size for size in borders])) if wanted[0] else (weight, of_weight.flip(flipped))
        )
    result = result * op.one("ALPHA", 1)
    memory.write(target, result + beta * memory.read(target) if (beta := op.one("BETA", 0)) else result)


def _batch_axes(op: Descriptor, x: Tensor) -> list[int]:
    if (mode := op.mode("MODE", "cudnnBackendNormMode_t")) != "BATCH_NORM" or op.all("PEER_STAT_DESCS"):
        raise NotSimulatedError(f"compute mode evaluates only batch norm on one device, not this {mode}")
    return [0, *range(2, x.dim())]


def _norm_forward(op: Descriptor, memory: Memory) -> None:
    def read(name: str) -> Tensor:
        return memory.read(op.one(name))

    x = read("XDESC")
    axes = _batch_axes(op, x)
    if op.mode("PHASE", "cudnnBackendNormFwdPhase_t") == "NORM_FWD_INFERENCE":
        mean, inverse = read("FWD_MEAN_DESC"), read("INV_VARIANCE_DESC")
    else:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        inverse = (variance + read("EPSILON_DESC")).rsqrt()
        memory.write(op.one("FWD_MEAN_DESC"), mean)
        memory.write(op.one("INV_VARIANCE_DESC"), inverse)
        if op.one("OUTPUT_RUNNING_MEAN_DESC"):
            count, factor = x.numel() // x.size(1), read("EXP_AVG_FACTOR_DESC")
            for name, value in (("MEAN", mean), ("VAR", variance * count / (count - 1))):
                updated = (1 - factor) * read(f"INPUT_RUNNING_{name}_DESC") + factor * value
                memory.write(op.one(f"OUTPUT_RUNNING_{name}_DESC"), updated)
    memory.write(op.one("YDESC"), (x - mean) * inverse * read("SCALE_DESC") + read("BIAS_DESC"))


def _norm_backward(op: Descriptor, memory: Memory) -> None:
    x, gradient, scale, mean, inverse = (
        memory.read(op.one(name))
        for name in ("XDESC", "DYDESC", "SCALE_DESC", "MEAN_DESC", "INV_VARIANCE_DESC")
    )
    axes, count = _batch_axes(op, x), x.numel() // x.size(1)
    unit = (x - mean) * inverse
    of_bias, of_scale = gradient.sum(axes, keepdim=True), (gradient * unit).sum(axes, keepdim=True)
    memory.write(op.one("DXDESC"), (gradient - (of_bias + unit * of_scale) / count) * (scale * inverse))
    memory.write(op.one("DSCALE_DESC"), of_scale)
    memory.write(op.one("DBIAS_DESC"), of_bias)


_POINTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in ("ADD", "SUB", "MUL", "DIV", "POW", "NEG", "ABS", "EXP", "LOG")
    },
    **{
        name: getattr(torch, name.lower())
        for name in ("SQRT", "RSQRT", "RECIPROCAL", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")
    },
    **{f"CMP_{name}": getattr(torch, name.lower()) for name in ("EQ", "GT", "GE", "LT", "LE")},
    "CMP_NEQ": torch.ne,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "IDENTITY": torch.clone,
    "TANH_FWD": torch.tanh,
    "SIGMOID_FWD": torch.sigmoid,
    "GELU_FWD": torch.nn.functional.gelu,
    "BINARY_SELECT": lambda x, other, chosen: torch.where(chosen != 0, x, other),
}


def _pointwise(op: Descriptor, memory: Memory) -> None:
    how = op.one("PW_DESCRIPTOR")
    mode = how.mode("MODE", "cudnnPointwiseMode_t").removeprefix("POINTWISE_")
    x, *others = (memory.read(op.one(name)) for name in ("XDESC", "BDESC", "TDESC") if op.one(name))
    x = x * op.one("ALPHA1", 1)
    others[:1] = [each * op.one("ALPHA2", 1) for each in others[:1]]
    low, high = how.one("RELU_LOWER_CLIP", 0), how.one("RELU_UPPER_CLIP", torch.inf)
    high = torch.inf if high > torch.finfo(x.dtype).max else high
    slope = how.one("RELU_LOWER_CLIP_SLOPE", 0)
    if mode == "RELU_FWD":
        result = x.clamp(low, high) + slope * (x - low).clamp(max=0) if slope else x.clamp(low, high)
    elif mode == "RELU_BWD":
        gradient = memory.read(op.one("DYDESC"))
        result = torch.where(x > low, torch.where(x < high, gradient, 0), gradient * slope if slope else 0)
    elif mode in _POINTWISE:
        result = _POINTWISE[mode](x, *others)
    else:
        raise NotSimulatedError(f"compute mode has no reference for the pointwise mode {mode}")
    target = _outputs(op)[0]
    memory.write(target, result.expand(target.all("DIMENSIONS")))


_OPERATIONS = {
    "OPERATION_CONVOLUTION_FORWARD": (_convolution, "Y"),
    "OPERATION_CONVOLUTION_BACKWARD_DATA": (_convolution, "DX"),
    "OPERATION_CONVOLUTION_BACKWARD_FILTER": (_convolution, "DW"),
    "OPERATION_NORM_FORWARD": (_norm_forward, "YDESC"),
    "OPERATION_NORM_BACKWARD": (_norm_backward, "DXDESC"),
    "OPERATION_POINTWISE": (_pointwise, "YDESC"),
}


def _outputs(op: Descriptor) -> list[Descriptor]:
    """Those that another operation may read."""
    if op.kind not in _OPERATIONS:
        raise NotSimulatedError(f"compute mode has no reference for {op.kind}")
    return op.all("DXDESC") or op.all(_OPERATIONS[op.kind][1])


@lru_cache(maxsize=1024)
def _in_order(graph: bytes) -> list[Descriptor]:
    """A graph's operations may be listed in any order. Each must follow those that write its inputs."""
    waiting: list[Descriptor] = json.loads(graph, object_hook=Descriptor).all("OPS")
    ordered = []

    def uids(tensors: list[Descriptor]) -> set[int]:
        return {tensor.one("UNIQUE_ID") for tensor in tensors}

    while waiting:
        unwritten = uids([tensor for op in waiting for tensor in _outputs(op)])
        ready = [op for op in waiting if not (uids(op.tensors()) - uids(_outputs(op))) & unwritten]
        if not ready:
            raise NotSimulatedError("the graph has a cycle")
        ordered += ready
        waiting = [op for op in waiting if op not in ready]
    return ordered


_Integers = ctypes.POINTER(ctypes.c_int64)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int64, _Integers, _Integers)
def _execute(graph: bytes, count: int, uids: Any, pointers: Any) -> int:
    try:
        memory = Memory(dict(zip(uids[:count], pointers[:count], strict=True)))
        with host_only():
            for op in _in_order(graph):
                _OPERATIONS[op.kind][0](op, memory)
    except BaseException as error:  # ctypes would print it and report success
        native().binpool_sim_cudnn_error(f"binpool simulator: {type(error).__name__}: {error}".encode())
        return 1
    return 0


def install() -> None:
    native().binpool_sim_cudnn_reference(_execute)
