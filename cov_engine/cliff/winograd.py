"""A 3x3 convolution of 7x7 maps by Winograd's method: 121 products for each pair of channels in place of 441."""

import numpy as np
import torch
from cov_kernels import Operators
from torch import Tensor, nn

from .pooling import BINS
from .resnet import Conv

POINTS = (0, 1, -1, 2, -0.5)  # Small and varied, which keeps rounding errors near a direct convolution's.


def _toom_cook(outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Transforms of the input, the filter and the products for so many outputs of three taps, in one dimension."""
    size = outputs + 2

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[: size - 1], terms, increasing=True), np.eye(terms)[-1]])  # And infinity.

    return np.linalg.inv(evaluation(size)).T, evaluation(3), evaluation(outputs).T


def transforms() -> tuple[Tensor, Tensor, Tensor]:
    """[11, 7], [11, 3] and [7, 11]: a row of seven as a tile of four and a tile of three, less the zero padding."""
    (in_four, filter_four, out_four), (in_three, filter_three, out_three) = _toom_cook(4), _toom_cook(3)
    inputs = np.vstack([np.pad(in_four, ((0, 0), (0, 3))), np.pad(in_three, ((0, 0), (4, 0)))])[:, 1:-1]
    outputs = torch.block_diag(torch.tensor(out_four), torch.tensor(out_three))
    return torch.tensor(inputs), torch.tensor(np.vstack([filter_four, filter_three])), outputs


class WinogradConv(nn.Module):
    """For float32 on the C++ backend, where res5's three such convolutions are half of all the work."""

    def __init__(self, ops: Operators, conv: Conv) -> None:
        super().__init__()
        (weight, self.bias), (inputs, filters, outputs) = conv.folded(), transforms()
        self.ops, self.inputs, self.outputs = ops, inputs.float(), outputs.float()
        taps = weight.permute(2, 3, 0, 1).flatten(0, 1).contiguous()
        self.weights = [ops.pack([torch.tensordot(row, taps, 1)]) for row in torch.kron(filters, filters).float()]

    def forward(self, x: Tensor) -> Tensor:
        count, channels, side = len(x), x.shape[1], len(self.inputs)
        columns = self.inputs @ x.permute(2, 3, 0, 1).reshape(BINS, -1)
        points = (self.inputs @ columns.view(side, BINS, -1)).view(-1, count, channels)
        products = torch.empty_like(points)

        def multiply(ops: Operators) -> None:
            for point, weight, product in zip(points, self.weights, products, strict=True):
                ops.linear(point, weight, product)

        self.ops.run(multiply)
        y = self.outputs @ (self.outputs @ products.view(side, side, -1)).view(side, -1)
        y = y.view(BINS, BINS, count, channels).permute(2, 0, 1, 3)
        return torch.add(y, self.bias, out=x.new_empty(y.shape)).relu_().permute(0, 3, 1, 2)
