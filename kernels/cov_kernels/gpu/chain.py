"""Programmatic dependent launch, from Hopper on.

A chained kernel may start before the one ahead of it has ended. Until `await_inputs` it reads only what no kernel of
the pass writes, and it uses the time to fetch weights into L2. Memory is then busy across the gap between kernels.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def release_next(CHAINED: tl.constexpr):
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def await_inputs(CHAINED: tl.constexpr):
    if CHAINED:
        gdc_wait()


@triton.jit
def fetch(starts, sizes, CHAINED: tl.constexpr):
    """Ask L2 for `sizes` bytes, a multiple of 16 or 0, from each of `starts`. Give every thread one of its own."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r",
            [starts, sizes],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
