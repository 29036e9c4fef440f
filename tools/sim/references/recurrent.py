"""The fused LSTM and GRU cells, which recurrent layers use when cuDNN is off."""

from __future__ import annotations

import torch
from torch import Tensor

from .table import reference

Maybe = Tensor | None


def _biased(gates: Tensor, bias: Maybe) -> Tensor:
    return gates if bias is None else gates + bias


@reference("_thnn_fused_lstm_cell")
def lstm(
    inputs: Tensor, hiddens: Tensor, cell: Tensor, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Tensor, ...]:
    admit, forget, offer, emit = (_biased(inputs, input_bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    admit, forget, offer, emit = admit.sigmoid(), forget.sigmoid(), offer.tanh(), emit.sigmoid()
    new_cell = forget * cell + admit * offer
    return emit * new_cell.tanh(), new_cell, torch.cat([admit, forget, offer, emit], 1)


@reference("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(
    of_hidden: Maybe, of_cell: Maybe, cell: Tensor, new_cell: Tensor, saved: Tensor, _: bool
) -> tuple[Tensor, ...]:
    admit, forget, offer, emit = saved.chunk(4, 1)
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    total = _biased(of_hidden * emit * (1 - new_cell.tanh() ** 2), of_cell)
    gates = [
        total * offer * admit * (1 - admit),
        total * cell * forget * (1 - forget),
        total * admit * (1 - offer**2),
        of_hidden * new_cell.tanh() * emit * (1 - emit),
    ]
    return torch.cat(gates, 1), total * forget, torch.cat(gates, 1).sum(0)


@reference("_thnn_fused_gru_cell")
def gru(
    inputs: Tensor, hiddens: Tensor, hidden: Tensor, input_bias: Maybe = None, hidden_bias: Maybe = None
) -> tuple[Tensor, Tensor]:
    new, old = _biased(inputs, input_bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    offer = (new[2] + reset * old[2]).tanh()
    return offer + keep * (hidden - offer), torch.cat([reset, keep, offer, hidden, old[2]], 1)


@reference("_thnn_fused_gru_cell_backward")
def gru_backward(gradient: Tensor, saved: Tensor, _: bool) -> tuple[Tensor, ...]:
    reset, keep, offer, hidden, recalled = saved.chunk(5, 1)
    of_keep = gradient * (hidden - offer) * keep * (1 - keep)
    of_offer = gradient * (1 - keep) * (1 - offer**2)
    of_reset = of_offer * recalled * reset * (1 - reset)
    inputs, hiddens = (torch.cat([of_reset, of_keep, last], 1) for last in (of_offer, of_offer * reset))
    return inputs, hiddens, gradient * keep, inputs.sum(0), hiddens.sum(0)
