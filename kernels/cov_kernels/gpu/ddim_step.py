import triton
import triton.language as tl
from torch import Tensor

from .launch import require_contiguous

BLOCK = 1024


@triton.jit
def ddim_step_kernel(sample_ptr, prediction_ptr, out_ptr, sample_scale, prediction_scale, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    sample = tl.load(sample_ptr + offsets, inside).to(tl.float32)
    prediction = tl.load(prediction_ptr + offsets, inside).to(tl.float32)
    tl.store(out_ptr + offsets, sample_scale * sample + prediction_scale * prediction, inside)


def ddim_step(sample: Tensor, prediction: Tensor, scales: tuple[float, float], out: Tensor) -> None:
    require_contiguous(sample=sample, prediction=prediction, out=out)
    ddim_step_kernel[(triton.cdiv(out.numel(), BLOCK),)](sample, prediction, out, *scales, out.numel(), BLOCK)
