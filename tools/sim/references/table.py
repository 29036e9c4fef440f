from __future__ import annotations

from collections.abc import Callable

from ..dispatch import Kernel

REFERENCES: dict[str, Kernel] = {}

# Ops that get half-precision arguments as float32. These use their CPU kernels, which would be slow in half
# precision, or would refuse the float32 statistics that CUDA's kernels save.
IN_FLOAT32 = {
    *("mm", "bmm", "addmm", "baddbmm", "_addmm_activation", "convolution_backward", "_slow_conv2d_forward"),
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward"),
    *("_weight_norm_interface", "_weight_norm_interface_backward", "_fused_rms_norm"),
}


def reference(*names: str, float32: bool = True) -> Callable[[Kernel], Kernel]:
    """Register the function for these overloads of `aten`, such as `mm.dtype`."""

    def register(function: Kernel) -> Kernel:
        REFERENCES.update(dict.fromkeys(names, function))
        IN_FLOAT32.update(name.partition(".")[0] for name in names if float32)
        return function

    return register
