"""torch's tools that rewrite a model pick layers by exact class, and would silently pass ours over.

Each is reached at a function that it looks up as it runs, so it does not matter how or when it was imported.
"""

from __future__ import annotations

import functools
import importlib
import warnings
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .conversion import as_reverted, revert, was_synchronised
from .planning.sites import Planned

Function = Callable[..., Any]


def install() -> None:
    _wrap("torch.fx.experimental.optimization", "matches_module_pattern", _match_namesakes)
    _wrap("torch.ao.quantization.fuse_modules", "_fuse_modules_helper", _revert_first)
    _wrap("torch.ao.quantization.quantize", "propagate_qconfig_", _revert_first)  # prepare and prepare_qat
    _wrap("torch.ao.quantization.quantize_fx", "_fuse_fx", _revert_graph_first)  # fuse_fx and prepare_fx


def _wrap(module_name: str, name: str, wrapper: Function) -> None:
    try:
        module = importlib.import_module(module_name)
        original = getattr(module, name)
    except (ImportError, AttributeError):  # torch means to remove its quantisation
        return
    setattr(module, name, functools.wraps(original)(functools.partial(wrapper, original)))


def _match_namesakes(matches: Function, pattern: Any, node: fx.Node, modules: dict[str, nn.Module]) -> bool:
    """Folding copies the convolution and changes its weights, so the result is still converted."""
    names = [str(each.target) for each in (node, *node.all_input_nodes) if each.op == "call_module"]
    namesakes = {name: as_reverted(modules[name]) for name in names if isinstance(modules.get(name), Planned)}
    return matches(pattern, node, ChainMap(namesakes, modules))


def _revert_graph_first(rewrite: Function, model: fx.GraphModule, *arguments: Any, **options: Any) -> Any:
    """A traced convolution has also read its weights, which torch would look for on the fused module."""
    ours = {name for name, module in model.named_modules() if isinstance(module, Planned)}
    for node in model.graph.find_nodes(op="get_attr"):
        if not node.users and node.target.rpartition(".")[0] in ours:
            model.graph.erase_node(node)
    return _revert_first(rewrite, model, *arguments, **options)


def _revert_first(rewrite: Function, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    """All of the model, since the steps of quantisation that follow go by class too."""
    if any(map(was_synchronised, model.modules())):
        warnings.warn(
            "torch's quantisation takes only its own layers, so these batch norms no longer synchronise. "
            "Call layers.revert(model) first to accept that.",
            RuntimeWarning,
            stacklevel=1,
        )
    if any(isinstance(module, Planned) for module in model.modules()):
        revert(model)
    return rewrite(model, *arguments, **options)
