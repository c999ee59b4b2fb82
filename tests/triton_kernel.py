"""A kernel as a user might write one. Triton reads its source, so it needs a file."""

import triton
import triton.language as tl


@triton.jit
def double(source, out, count: tl.constexpr):
    places = tl.arange(0, count)
    tl.store(out + places, tl.load(source + places) * 2)
