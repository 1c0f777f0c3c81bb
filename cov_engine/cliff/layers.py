"""Inference-only stand-ins for the model's layers: norms folded, weights in the form that the device runs fastest."""

from typing import cast

import torch
from cov_kernels import Operators
from torch import Tensor, nn
from torch.nn import functional

from .resnet import Conv, Res5, finish
from .winograd import WinogradConv


class PackedLinear(nn.Module):
    """The C++ matrix kernel."""

    def __init__(self, ops: Operators, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.ops, self.packed = ops, ops.pack([weight], bias)

    def forward(self, x: Tensor) -> Tensor:
        out = torch.empty(*x.shape[:-1], self.packed.outputs, dtype=torch.float32)
        self.ops.linear(x.float().contiguous().view(-1, x.shape[-1]), self.packed, out.view(-1, out.shape[-1]))
        return out


class PackedConv(nn.Module):
    """With channels last, a 1x1 convolution is a linear layer."""

    def __init__(self, ops: Operators, conv: Conv) -> None:
        super().__init__()
        weight, bias = conv.folded()
        self.linear, self.stride, self.relu = PackedLinear(ops, weight.flatten(1), bias), conv.stride, conv.relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.permute(0, 2, 3, 1)[:, :: self.stride, :: self.stride]
        return finish(self.linear(rows).permute(0, 3, 1, 2), residual, self.relu)


class FoldedConv(nn.Module):
    """PyTorch's convolution. cuDNN also adds the bias and the residual and applies the ReLU, in the same kernel."""

    def __init__(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        weight, bias = conv.folded()
        self.weight, self.bias = weight.to(device, dtype, memory_format=torch.channels_last), bias.to(device, dtype)
        self.geometry = ((conv.stride,) * 2, (weight.shape[2] // 2,) * 2, (1, 1), 1)
        self.relu = conv.relu
        # The stem's three channels do not suit cuDNN's fused kernels.
        self.fused = conv.relu and weight.shape[1] % 8 == 0 and torch.backends.cudnn.is_acceptable(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = x.to(self.weight.dtype)
        if not self.fused:
            return finish(functional.conv2d(x, self.weight, self.bias, *self.geometry), residual, self.relu)
        if residual is None:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, *self.geometry)
        return torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, self.bias, *self.geometry)


def fold(model: nn.Module) -> None:
    """Only fold the norms, in place."""
    for conv in [module for module in model.modules() if isinstance(module, Conv)]:
        conv.weight, conv.bias = (nn.Parameter(part, requires_grad=False) for part in conv.folded())
        conv.norm = None


def convert(module: nn.Module, ops: Operators, dtype: torch.dtype) -> nn.Module:
    """Replace the layers of a float32 module on the CPU, in place. Boxes, anchors and samples stay float32."""
    packs = ops.name == "cpu"
    if isinstance(module, Conv):
        if packs and dtype == torch.float32 and module.weight.shape[2] == 1:
            return PackedConv(ops, module)
        return FoldedConv(module, ops.device, dtype)
    if isinstance(module, nn.Linear) and packs:
        return PackedLinear(ops, module.weight, module.bias)
    if isinstance(module, nn.Linear | nn.LayerNorm):
        return module.to(ops.device, ops.activation_dtype(dtype))
    if isinstance(module, Res5) and packs and dtype == torch.float32:
        for block in module:
            block.add_module("conv2", WinogradConv(ops, cast(Conv, block.conv2)))
    for name, child in module.named_children():
        setattr(module, name, convert(child, ops, dtype))
    return module
