"""ResNet-50's parts under detectron2's names, with frozen BatchNorm."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d

BGR_MEAN = (103.530, 116.280, 123.675)


class Conv(nn.Module):
    """A convolution with its norm or bias, an optional residual and an optional ReLU: what one kernel can do."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 1, stride: int = 1, relu: bool = True, norm: bool = True
    ) -> None:
        super().__init__()
        self.stride, self.relu = stride, relu
        self.weight = nn.Parameter(torch.empty(outputs, inputs, size, size))
        nn.init.normal_(self.weight, std=((1 + relu) / (inputs * size**2)) ** 0.5 if norm else 0.01)
        self.norm = FrozenBatchNorm2d(outputs) if norm else None
        if not norm:
            self.bias = nn.Parameter(torch.zeros(outputs))

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of the one convolution that equals this one and its norm."""
        if self.norm is None:
            return self.weight, self.bias
        scale = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], self.norm.bias - self.norm.running_mean * scale

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weight, bias = self.folded()
        return finish(functional.conv2d(x, weight, bias, self.stride, weight.shape[2] // 2), residual, self.relu)


def finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        y += residual
    return y.relu_() if relu else y


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1, late_stride: bool = False) -> None:
        super().__init__()
        self.shortcut = Conv(inputs, 4 * width, 1, stride, relu=False) if inputs != 4 * width else None
        self.conv1 = Conv(inputs, width, 1, 1 if late_stride else stride)
        self.conv2 = Conv(width, width, 3, stride if late_stride else 1)
        self.conv3 = Conv(width, 4 * width)
        self.conv3.weight.data /= 4  # Random weights then keep activations within float16's range.

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv2(self.conv1(x)), x if self.shortcut is None else self.shortcut(x))


def _stage(inputs: int, width: int, blocks: int, stride: int, late_stride: bool) -> nn.Sequential:
    rest = (Bottleneck(4 * width, width) for _ in range(blocks - 1))
    return nn.Sequential(Bottleneck(inputs, width, stride, late_stride), *rest)


class Backbone(nn.Module):
    mean: Tensor

    def __init__(self, late_stride: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(BGR_MEAN, device="cpu"), persistent=False)
        stem = Conv(3, 64, 7, 2)
        stem.weight.data /= 64  # Pixels are not divided by their spread.
        self.stem = nn.ModuleDict({"conv1": stem})
        self.res2 = _stage(64, 64, 3, 1, late_stride)
        self.res3 = _stage(256, 128, 4, 2, late_stride)
        self.res4 = _stage(512, 256, 6, 2, late_stride)

    def forward(self, pixels: Tensor) -> Tensor:
        """RGB bytes [height, width, 3] to features [1, 1024, height / 16, width / 16], channels last."""
        x = (pixels.to(self.mean.dtype).flip(2) - self.mean)[None].permute(0, 3, 1, 2)
        return self.res4(self.res3(self.res2(functional.max_pool2d(self.stem["conv1"](x), 3, 2, 1))))


class Res5(nn.ModuleList):
    """The last stage, run on each region.

    Its first 1x1 convolutions have stride 2, so they read only 7x7 of RoIAlign's 14x14 bins. Being linear, they also
    commute with it. Here they have no stride and no ReLU, and `enter` may come before or after the pooling.
    """

    def __init__(self) -> None:
        super().__init__(_stage(1024, 512, 3, 1, False))
        self.first.conv1.relu = False

    @property
    def first(self) -> Bottleneck:
        return next(block for block in self if isinstance(block, Bottleneck))

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert self.first.shortcut is not None
        return self.first.conv1(x), self.first.shortcut(x)

    def forward(self, narrow: Tensor, shortcut: Tensor) -> Tensor:
        """What `enter` gives at 7x7 bins, to [regions, 2048]."""
        x = self.first.conv3(self.first.conv2(narrow.relu()), shortcut)
        return self[2](self[1](x)).mean((2, 3))
