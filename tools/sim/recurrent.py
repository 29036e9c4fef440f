"""cuDNN's recurrent layers need a real handle even to size their memory, so torch's own cells run instead."""

from __future__ import annotations

import warnings
from functools import wraps
from typing import Any

import torch

replaced = False


def _without_cudnn(method: Any) -> Any:
    @wraps(method)
    def call(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        global replaced
        if not (torch._C._get_cudnn_enabled() and any(weight.is_cuda for weight in layer.parameters())):
            return method(layer, *args, **kwargs)
        if not replaced:
            message = "binpool simulator: recurrent layers run without cuDNN, so their memory is not a GPU's."
            warnings.warn(message, stacklevel=2)
        replaced = True
        torch._C._set_cudnn_enabled(False)
        try:
            return method(layer, *args, **kwargs)
        finally:
            torch._C._set_cudnn_enabled(True)

    return call


def install() -> None:
    nn: Any = torch.nn
    nn.RNNBase.flatten_parameters = _without_cudnn(nn.RNNBase.flatten_parameters)
    for kind in (nn.RNN, nn.LSTM, nn.GRU):
        kind.forward = _without_cudnn(kind.forward)
