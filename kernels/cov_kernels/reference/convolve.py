from torch import Tensor
from torch.nn import functional

from ..layouts import Weight


def convolve(x: Tensor, filters: Weight, bias: Tensor | None, out: Tensor) -> None:
    """The 3x3 convolution of `x` [batch, height, width, channels], padded with zeros.

    `filters` is packed from [outputs, channels x 3 x 3]. If `out` is twice as high and wide, pixels are first doubled.
    """
    enlarged = functional.interpolate(x.permute(0, 3, 1, 2), out.shape[1:3])
    out.copy_(functional.conv2d(enlarged, filters.data.unflatten(1, (-1, 3, 3)), bias, padding=1).permute(0, 2, 3, 1))
