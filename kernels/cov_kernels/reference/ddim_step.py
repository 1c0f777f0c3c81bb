from torch import Tensor

from ..layouts import Posterior, widen


def ddim_step(
    sample: Tensor, prediction: Tensor, scales: tuple[float, float], out: Tensor, posterior: Posterior | None = None
) -> None:
    """out = scales[0] x sample + scales[1] x prediction; `out` may be `sample`.

    Between any two noise levels, in either direction and for any prediction type, DDIM's update has this form. With
    `posterior` that sum is the clean estimate: it is clipped to [-1, 1], then mixed with the sample and the noise.
    """
    moved = scales[0] * sample + scales[1] * widen(prediction)
    if posterior:
        of_clean, of_sample, of_noise = posterior.scales
        moved = of_clean * moved.clamp(-1, 1) + of_sample * sample + of_noise * posterior.noise
    out.copy_(moved)
