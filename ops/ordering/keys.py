"""Integer keys that order every real dtype as torch does."""

from __future__ import annotations

from dataclasses import dataclass

import torch

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_INFINITY_BITS = {
    torch.float16: 0x7C00,
    torch.bfloat16: 0x7F80,
    torch.float32: 0x7F80_0000,
    torch.float64: 0x7FF0_0000_0000_0000,
}
DTYPES = frozenset({torch.bool, *_SIGNED.values(), *_UNSIGNED, *_INFINITY_BITS})

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as signed integers, which every indexing kernel accepts and none alters."""
    return tensor.view(_SIGNED[tensor.itemsize])


@dataclass(frozen=True)
class Order:
    """Maps values to signed keys of the same width, so that the first in the order has the lowest key.

    Both zeros share a key. So do all NaNs, which rank above infinity. `kernels.load_keys` is its twin.
    """

    dtype: torch.dtype
    descending: bool = False

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def highest(self) -> int:
        return (1 << self.width - 1) - 1

    @property
    def lowest(self) -> int:
        return ~self.highest

    @property
    def infinity(self) -> int:
        """The bits of infinity, or 0 for a dtype without one."""
        return _INFINITY_BITS.get(self.dtype, 0)

    @property
    def is_unsigned(self) -> bool:
        return self.dtype in _UNSIGNED

    @property
    def flip(self) -> int:
        """The bits to invert last: the top one moves unsigned values down, and all of them reverse."""
        return (self.lowest if self.is_unsigned else 0) ^ (-1 if self.descending else 0)

    @property
    def nan_key(self) -> int:
        return self.highest ^ self.flip

    def keys(self, bits: torch.Tensor) -> torch.Tensor:
        """A new contiguous tensor of keys. It takes two more of that size meanwhile."""
        keys = bits.clone(memory_format=torch.contiguous_format)
        if self.infinity:
            sign = keys >> self.width - 1
            is_nan = keys.bitwise_and_(self.highest) > self.infinity
            keys.bitwise_xor_(sign).sub_(sign).masked_fill_(is_nan, self.highest)
        return keys.bitwise_xor_(self.flip) if self.flip else keys


def is_ours(tensor: object) -> bool:
    """Whether `tensor` has elements that these algorithms can order. Anything else is torch's to answer."""
    return (
        isinstance(tensor, torch.Tensor)
        and tensor.device.type in ("cpu", "cuda")
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and tensor.dtype in DTYPES
        and tensor.ndim > 0
        and tensor.numel() > 0
    )
