import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Posterior
from .launch import require_contiguous

BLOCK = 1024


@triton.jit
def ddim_step_kernel(
    sample_ptr,
    prediction_ptr,
    out_ptr,
    size,
    sample_scale,
    prediction_scale,
    noise_ptr,
    of_clean,
    of_sample,
    of_noise,
    BLOCK: tl.constexpr,
):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    sample = tl.load(sample_ptr + offsets, inside).to(tl.float32)
    moved = sample_scale * sample + prediction_scale * tl.load(prediction_ptr + offsets, inside).to(tl.float32)
    if noise_ptr is not None:
        clean = tl.where(moved > 1, 1.0, tl.where(moved < -1, -1.0, moved))  # NaN stays.
        moved = of_clean * clean + of_sample * sample + of_noise * tl.load(noise_ptr + offsets, inside)
    tl.store(out_ptr + offsets, moved, inside)


def ddim_step(
    sample: Tensor, prediction: Tensor, scales: tuple[float, float], out: Tensor, posterior: Posterior | None = None
) -> None:
    noise, size = posterior.noise if posterior else None, out.numel()
    require_contiguous(sample=sample, prediction=prediction, out=out, noise=noise)
    mixing = map(float, posterior.scales) if posterior else (None,) * 3
    ddim_step_kernel[(-(-size // BLOCK),)](sample, prediction, out, size, *map(float, scales), noise, *mixing, BLOCK)
