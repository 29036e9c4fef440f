"""Turning a model's layers into binpool's, and back.

Only each module's class changes. So its parameters, buffers and hooks, and all that refers to them, stay.
"""

from __future__ import annotations

from collections import Counter
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from .conv.modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from .fusion import can_fuse, fused_forward
from .norm.modules import BatchNorm1d, BatchNorm2d, BatchNorm3d
from .planning import passes
from .planning.sites import Planned, name_layers

Model = TypeVar("Model", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
}
_NAMESAKES = {ours: namesake for namesake, ours in _OURS.items()}
_BEHAVIOUR = ("forward", "_conv_forward", "_check_input_dim")


def convert(model: Model, *, fuse: bool = False) -> Model:
    """Make the convolutions and batch norms of `model` binpool's, in place, and return it.

    A layer with a `forward` of its own is left alone. With `fuse`, a batch norm runs as one `BatchNormReLU`
    with the residual sum and the ReLU after it, wherever its parent's `forward` provably allows.
    """
    _require_module(model, "convert")
    for module in model.modules():
        if not any(name in vars(module) for name in _BEHAVIOUR):
            _change_class(module, _converted)
    if fuse:
        _fuse(model)
    name_layers(model)
    if not isinstance(model, Planned) and any(isinstance(module, Planned) for module in model.modules()):
        passes.watch(model)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model. `BatchNormReLU` has no namesake, and stays."""
    _require_module(model, "revert")
    for module in model.modules():
        passes.unwatch(module)
        _change_class(module, _reverted)
        if not isinstance(module, Planned):
            vars(module).pop("_site", None)
    return model


def _require_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"layers.{function} takes a torch.nn.Module, not {type(model).__name__}.")


def _fuse(model: nn.Module) -> None:
    parents = Counter(child for module in model.modules() for child in module._modules.values())
    for module in model.modules():
        # Fusion can delay a batch norm past another child, which must not be able to call it.
        shares = any(parents[child] > 1 and isinstance(child, _BatchNorm) for child in module.children())
        if not shares and "forward" not in vars(module) and can_fuse(module):
            _change_class(module, _fused)


def _change_class(module: Any, change: Any) -> None:
    kind = type(module)
    if isinstance(module, LazyModuleMixin) and module.cls_to_become is not None:
        vars(module)["cls_to_become"] = change(module.cls_to_become)
    elif parametrize.is_parametrized(module):
        # torch made this class, and returns to its first base when the last parametrization goes.
        base = change(kind.__bases__[0])
        if base is not kind.__bases__[0]:
            module.__class__ = type(kind.__name__, (base,), dict(vars(kind)))
    elif change(kind) is not kind:
        module.__class__ = change(kind)


@cache
def _converted(kind: type) -> type:
    namesake = next((base for base in kind.__mro__ if base in _OURS), None)
    if namesake is None or issubclass(kind, Planned):
        return kind
    if kind is namesake:
        return _OURS[kind]
    if any(getattr(kind, name, None) is not getattr(namesake, name, None) for name in _BEHAVIOUR):
        return kind
    return _derive(kind, _converted, _OURS[namesake])


def _reverted(kind: type) -> type:
    return _NAMESAKES.get(kind) or vars(kind).get("_original", kind)


@cache
def _fused(kind: type[nn.Module]) -> type:
    return kind if "_original" in vars(kind) else _derive(kind, _fused, forward=fused_forward(kind.forward))


def _derive(original: type, maker: Any, *mixins: type, **members: Any) -> type:
    """A subclass of a user's class. It has no name to import, so a pickle calls `maker` to get it again."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new, (maker, original), module.__getstate__()

    members |= {"_original": original, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original, *mixins), members)


def _new(maker: Any, original: type) -> nn.Module:
    return object.__new__(maker(original))
