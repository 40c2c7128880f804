import triton
import triton.language as tl


@triton.jit
def kernel(x, out, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    top = tl.full([BLOCK], float("-inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        top = tl.maximum(top, tl.load(x + at + start))
    shift = tl.max(top)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        total += tl.exp(tl.load(x + at + start) - shift)
    scale = tl.sum(total)
    for start in range(0, columns, BLOCK):
        tl.store(out + at + start, tl.exp(tl.load(x + at + start) - shift) / scale)
