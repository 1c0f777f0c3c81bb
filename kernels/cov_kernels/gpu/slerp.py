import triton
import triton.language as tl
from torch import Tensor

from .launch import require_contiguous


@triton.jit
def slerp_kernel(start_ptr, end_ptr, fractions_ptr, out_ptr, size, BLOCK: tl.constexpr):
    # Every fraction's program finds the angle for itself: reading the pair again is cheaper than a second launch.
    pair, k = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start_ptr += pair * size
    end_ptr += pair * size
    out_ptr += (pair * tl.num_programs(1) + k) * size
    lanes = tl.arange(0, BLOCK)

    ab = tl.zeros([BLOCK], tl.float64)
    aa = tl.zeros([BLOCK], tl.float64)
    bb = tl.zeros([BLOCK], tl.float64)
    for at in range(0, size, BLOCK):
        a = tl.load(start_ptr + at + lanes, at + lanes < size, other=0.0).to(tl.float64)
        b = tl.load(end_ptr + at + lanes, at + lanes < size, other=0.0).to(tl.float64)
        ab += a * b
        aa += a * a
        bb += b * b
    cosine = tl.sum(ab, 0) / tl.sqrt(tl.sum(aa, 0) * tl.sum(bb, 0))
    curved = 1 - cosine * cosine > 1e-10
    sine = tl.sqrt(1 - cosine * cosine)

    # Triton has no acos outside libdevice. Adding sin(true angle - angle) cubes the error each time.
    angle = (1 - cosine) * 1.5707963
    for _ in range(4):
        angle += sine * tl.cos(angle) - cosine * tl.sin(angle)
    share = tl.load(fractions_ptr + k).to(tl.float64)
    from_start = tl.where(curved, tl.sin((1 - share) * angle) / sine, 1 - share)
    from_end = tl.where(curved, tl.sin(share * angle) / sine, share)

    for at in range(0, size, BLOCK):
        a = tl.load(start_ptr + at + lanes, at + lanes < size).to(tl.float64)
        b = tl.load(end_ptr + at + lanes, at + lanes < size).to(tl.float64)
        tl.store(out_ptr + at + lanes, (from_start * a + from_end * b).to(tl.float32), at + lanes < size)


def slerp(start: Tensor, end: Tensor, fractions: Tensor, out: Tensor) -> None:
    require_contiguous(start=start, end=end, fractions=fractions, out=out)
    slerp_kernel[len(start), len(fractions)](start, end, fractions, out, start.shape[1], 4096, num_warps=16)
