from torch import Tensor

from ..layouts import widen


def ddim_step(sample: Tensor, prediction: Tensor, scales: tuple[float, float], out: Tensor) -> None:
    """out = scales[0] x sample + scales[1] x prediction; `out` may be `sample`.

    Between any two noise levels, in either direction and for any prediction type, DDIM's update has this form.
    """
    out.copy_(scales[0] * sample + scales[1] * widen(prediction))
