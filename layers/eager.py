"""When a layer may touch raw memory. Everywhere else it is its `torch.nn` namesake."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from binpool.alloc.torch_private import LOSES_HOOKS_OF_SAVED_LEAVES, saveable

from . import native

PLAIN = native.PLAIN
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def on_device(tensor: Any) -> bool:
    """Whether `tensor` is an ordinary CUDA tensor, with no compiler, tracer or transform looking on."""
    return tensor is not None and signature(tensor) is not None


def signature(*tensors: Any) -> bytes | None:
    """`native.signature`, if each of `tensors` is `on_device` or None."""
    if is_compiling() or forward_ad._current_level >= 0:
        return None
    found = native.signature(*tensors)
    if found is not None and _is_torch_function_mode_enabled() and _function_mode_watches():
        return None
    return found


def _function_mode_watches() -> bool:
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def suits_a_plan(signature: bytes | None) -> bool:
    """False where a backward pass needs torch's ops, as it does to be differentiated in its turn."""
    return signature is not None and not torch.is_grad_enabled()


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` less its Python wrappers, which serve only transforms that `on_device` rules out."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return (lambda *arguments: apply(*map(saveable, arguments))) if LOSES_HOOKS_OF_SAVED_LEAVES else apply


def is_like(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    return tensor.shape == shape and tensor.dtype is dtype and tensor.device == device


def as_leaf(layer: nn.Module, *arguments: Any) -> Any:
    """Record a call of `layer` in a torch.fx trace, which takes only `torch.nn`'s own classes for leaves."""
    tracer = arguments[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), arguments, {})


def traced_inside(layer: nn.Module, input: Any) -> bool:
    return isinstance(input, torch.fx.Proxy) and getattr(input.tracer, "root", layer) is not layer
