"""ReLU's mask as cuDNN stores it: one bit an element in channels-last order, the least significant first."""

from __future__ import annotations

import torch
from torch import Tensor

# Multiplying by this gathers the lowest bit of each of a word's eight bytes in its top byte.
_GATHER = 0x0102040810204080


def pack(output: Tensor) -> Tensor:
    """The bits of `output > 0`. Takes one more byte an element while it runs."""
    words = (output.movedim(1, -1) > 0).reshape(-1).view(torch.int64)
    return words.mul_(_GATHER).view(torch.uint8)[7::8].clone(memory_format=torch.contiguous_format)


def unpack(mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A channels-last bool tensor of `shape`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=mask.device)
    bits = (mask.unsqueeze(1) >> shifts).bitwise_and_(1).view(torch.bool)
    return bits.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
