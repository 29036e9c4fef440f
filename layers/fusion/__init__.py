"""`convert(model, fuse=True)`: finding batch norm, residual and ReLU in a module's `forward`."""

from .program import can_fuse, fused_forward

__all__ = ["can_fuse", "fused_forward"]
