import triton
import triton.language as tl


@triton.jit
def add_totals(values, total, BLOCK: tl.constexpr):
    block = tl.load(values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(total, tl.cumsum(block, 0).max())
