"""Noticing the end of a pass: the outermost backward finishes or, in inference, the model returns."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_leaves

from .sites import name_layers

_MOST_RETURNS = 8  # a model that returns this often with no backward is in inference without no_grad
_CALL = nn.Module._call_impl.__code__

waiting: Callable[[], None] | None = None  # to be called when the pass ends
_queued_for = -1
_returns: Counter[int] = Counter()  # by model, while a backward is expected


def at_end(callback: Callable[[], None]) -> None:
    """Call `callback` once, when the running pass ends."""
    global waiting
    waiting = callback
    _after_backward()


def watch(model: nn.Module) -> None:
    """Name the layers of `model`, and notice when it returns."""
    if _model_returned not in model._forward_hooks.values():
        name_layers(model)
        model.register_forward_hook(_model_returned)


def unwatch(model: nn.Module) -> None:
    for key in [key for key, hook in model._forward_hooks.items() if hook is _model_returned]:
        del model._forward_hooks[key]


def returned(module: nn.Module, output: Any) -> None:
    """Called, while a callback is `waiting`, as a layer or a watched model returns."""
    if torch._C._current_graph_task_id() != -1:  # a checkpoint's recomputation
        return
    outermost = _outermost_module()
    if outermost is not None and outermost is not module:
        watch(outermost)  # too late for a call that began with no hooks, but not for the next
        return
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    nodes = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    for node in nodes:  # backward may never reach a layer: all can be frozen
        node.register_prehook(_after_backward)
    backward_follows = nodes or (torch.is_grad_enabled() and not tensors)
    if backward_follows or _returns:
        _returns[id(module)] += 1
        if _returns[id(module)] < _MOST_RETURNS:
            return
    _end()


def _model_returned(module: nn.Module, arguments: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and waiting:
        returned(module, output)


# torch 2.9 would compile a model's hook as a second graph, which strict export refuses.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(_model_returned.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))


def _outermost_module() -> nn.Module | None:
    frame, outermost = sys._getframe(), None
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code is _CALL:
            outermost = frame
    return outermost.f_locals["self"] if outermost else None


def _after_backward(*_: Any) -> None:
    global _queued_for
    task = torch._C._current_graph_task_id()
    if task not in (-1, _queued_for):
        _queued_for = task
        torch.autograd.Variable._execution_engine.queue_callback(_backward_finished)


def _backward_finished() -> None:
    enclosing = torch._C._current_autograd_node()
    if enclosing is None:
        _end()
    else:  # a reentrant checkpoint ran this backward inside a node of another
        enclosing.register_hook(_after_backward)


def _end() -> None:
    global waiting
    if waiting and not torch.cuda.is_current_stream_capturing():
        callback, waiting = waiting, None
        _returns.clear()
        callback()
