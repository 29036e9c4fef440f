"""The three fused kernels behind `scaled_dot_product_attention`, written out in full.

The forward pass saves its dropout seed where the kernel would, and the backward pass draws the same mask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import randomness
from .table import reference

Maybe = Tensor | None


class _Attention:
    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Maybe,
        p: float,
        causal: bool,
        scale: float | None,
        saved: Maybe = None,
    ) -> None:
        self.heads = k.size(-3)  # each may serve several query heads
        self.q = q
        self.k, self.v = (each.repeat_interleave(q.size(-3) // each.size(-3), -3) for each in (k, v))
        self.scale = q.size(-1) ** -0.5 if scale is None else scale
        scores = q @ self.k.mT * self.scale
        if bias is not None:
            scores += bias
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        self.logsumexp = scores.logsumexp(-1)
        self.weights = scores.softmax(-1).masked_fill_(self.logsumexp.isneginf()[..., None], 0)
        self.seed = randomness.generator().initial_seed() if saved is None else 0
        self.kept: Tensor | float = 1.0
        if p:
            generator = torch.Generator().manual_seed(self.seed if saved is None else int(_seed_in(saved)))
            self.kept = (torch.rand(scores.shape, generator=generator) >= p) * (0 if p == 1 else 1 / (1 - p))

    def outputs(self) -> tuple[Tensor, Callable[[Tensor], Any]]:
        def fill_logsumexp(out: Tensor) -> None:  # each kernel pads or shapes it in its own way
            out.zero_().flatten(2)[..., : self.q.size(-2)] = self.logsumexp

        return (self.weights * self.kept) @ self.v, fill_logsumexp

    def save_seed(self, out: Tensor) -> None:
        _seed_in(out).fill_(self.seed)

    def gradients(self, gradient: Tensor) -> tuple[Tensor, ...]:
        of_weights = gradient @ self.v.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_k, of_v = of_scores.mT @ self.q * self.scale, (self.weights * self.kept).mT @ gradient
        of_k, of_v = (each.unflatten(-3, (self.heads, -1)).sum(-3) for each in (of_k, of_v))
        return of_scores @ self.k * self.scale, of_k, of_v, of_scores


def _seed_in(state: Tensor) -> Tensor:
    return state.view(torch.int64).view(-1)[0]


@reference("_scaled_dot_product_efficient_attention")
def efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Maybe,
    _: bool,
    p: float = 0,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[Any, ...]:
    attention = _Attention(q, k, v, bias, p, causal, scale)
    return *attention.outputs(), attention.save_seed


@reference("_scaled_dot_product_cudnn_attention")
def cudnn(*args: Any, scale: float | None = None) -> tuple[Any, ...]:
    output, logsumexp, save_seed = efficient(*args[:7], scale=scale)
    return output, logsumexp, None, None, None, None, save_seed


@reference("_scaled_dot_product_flash_attention")
def flash(q: Tensor, k: Tensor, v: Tensor, *rest: Any, scale: float | None = None) -> tuple[Any, ...]:
    return cudnn(q, k, v, None, True, *rest, scale=scale)


@reference("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    q, k, v, bias, _, _, seed, _, p, _, *causal = args
    return _Attention(q, k, v, bias, p, any(causal), scale, seed).gradients(gradient)


@reference("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    q, k, v, _, _, seed, _, bias, *_, p, causal = args
    return _Attention(q, k, v, bias, p, causal, scale, seed).gradients(gradient)[:3]


@reference("_scaled_dot_product_flash_attention_backward")
def flash_backward(gradient: Tensor, *args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    q, k, v, *_, p, causal, seed, _ = args
    return _Attention(q, k, v, None, p, causal, scale, seed).gradients(gradient)[:3]
