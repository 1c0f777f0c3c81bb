"""diffusers' ResNet and transformer blocks over the engine's operators, for one timestep a batch and one prompt.

Each stands in for the module that it is made from and shares its weights, so diffusers still wires the network.
"""

from typing import Any

import torch
from cov_kernels import Norm, Operators
from torch import Tensor, nn
from torch.nn import functional


def rows(x: Tensor) -> Tensor:
    """[B, C, H, W] as [B, pixels, C]: the same memory, if it is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1, 2).contiguous()


def picture(x: Tensor, like: Tensor) -> Tensor:
    return x.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


class Convolution(nn.Module):
    """A 3x3 convolution that keeps the size."""

    def __init__(self, conv: nn.Conv2d, ops: Operators) -> None:
        super().__init__()
        self.filters, self.bias, self.ops = ops.pack([conv.weight.flatten(1)]), conv.bias, ops

    def forward(self, x: Tensor, biased: bool = True, scale: int = 1) -> Tensor:
        out = x.new_empty(len(x), scale * x.shape[2], scale * x.shape[3], self.filters.outputs)
        self.ops.convolve(x.permute(0, 2, 3, 1).contiguous(), self.filters, self.bias if biased else None, out)
        return out.permute(0, 3, 1, 2)


class Upsampler(nn.Module):
    def __init__(self, conv: Convolution) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """A UNet gives `size` where doubling would not match a skip connection."""
        return self.conv(x, scale=2) if size is None else self.conv(functional.interpolate(x, size))


def unbiased(conv: nn.Conv2d | Convolution, x: Tensor) -> Tensor:
    """PyTorch adds a convolution's bias in a launch of its own, so the next operator takes it over."""
    if isinstance(conv, Convolution):
        return conv(x, biased=False)
    return functional.conv2d(x, conv.weight, None, conv.stride, conv.padding)


class GroupNorm(nn.Module):
    def __init__(self, module: nn.GroupNorm, ops: Operators, silu: bool = True) -> None:
        super().__init__()
        self.norm, self.ops, self.silu = Norm(module.weight, module.bias, module.eps, module.num_groups), ops, silu

    def forward(self, x: Tensor, shift: Tensor | None = None) -> Tensor:
        given = rows(x)
        out = torch.empty_like(given)
        self.ops.group_norm(given, shift, self.norm, self.silu, out)
        return picture(out, x)


class Resnet(nn.Module):
    """`columns` are this block's in a row of the time table, which includes the first convolution's bias."""

    def __init__(self, block: Any, ops: Operators, columns: slice) -> None:
        super().__init__()
        self.norm1, self.norm2 = GroupNorm(block.norm1, ops), GroupNorm(block.norm2, ops)
        self.conv1, self.conv2, self.shortcut = block.conv1, block.conv2, block.conv_shortcut
        self.bias = block.conv2.bias + (0 if self.shortcut is None else self.shortcut.bias)
        self.ops, self.columns = ops, columns

    def forward(self, x: Tensor, times: Tensor | None = None, **_: Any) -> Tensor:
        shift = self.conv1.bias if times is None else times[0, self.columns]
        y = rows(unbiased(self.conv2, self.norm2(unbiased(self.conv1, self.norm1(x)), shift)))
        skip = rows(x) if self.shortcut is None else rows(x) @ self.shortcut.weight.flatten(1).T
        self.ops.add_bias(y, skip, self.bias)
        return picture(y, x)


class TransformerBlock(nn.Module):
    def __init__(self, block: Any, ops: Operators, context: Tensor) -> None:
        super().__init__()
        own, cross = block.attn1, block.attn2
        self.ops, self.heads = ops, own.heads
        self.norms = [Norm(norm.weight, norm.bias, norm.eps) for norm in (block.norm1, block.norm2, block.norm3)]
        self.qkv = torch.cat([own.to_q.weight, own.to_k.weight, own.to_v.weight])
        self.own_out, self.cross_q, self.cross_out = own.to_out[0], cross.to_q, cross.to_out[0]
        self.prompt = [self._split(layer(context)) for layer in (cross.to_k, cross.to_v)]
        self.widen, self.narrow = block.ff.net[0].proj, block.ff.net[2]

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def forward(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Changes `residual` in place, and returns what is still to be added to it."""

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(residual.shape)

        normed = torch.empty_like(residual)
        self.ops.layer_norm(update, residual, self.norms[0], normed)
        mixed = attend(*map(self._split, functional.linear(normed, self.qkv).chunk(3, dim=2)))
        self.ops.layer_norm(self.own_out(mixed), residual, self.norms[1], normed)
        # Every picture has the same prompt, so their pixels are the queries of one sequence.
        mixed = attend(self._split(self.cross_q(normed).flatten(0, 1)[None]), *self.prompt)
        self.ops.layer_norm(self.cross_out(mixed), residual, self.norms[2], normed)
        hidden = normed.new_empty(*normed.shape[:2], self.narrow.in_features)
        self.ops.geglu(self.widen(normed), hidden)
        return self.narrow(hidden)


class Transformer(nn.Module):
    def __init__(self, module: Any, ops: Operators, context: Tensor) -> None:
        super().__init__()
        self.norm, self.ops = GroupNorm(module.norm, ops, silu=False), ops
        self.blocks = nn.ModuleList(TransformerBlock(block, ops, context) for block in module.transformer_blocks)
        self.enter, self.leave = module.proj_in, module.proj_out  # Linear, or convolutions of one pixel.

    def forward(self, x: Tensor, **_: Any) -> tuple[Tensor]:
        residual = functional.linear(rows(self.norm(x)), self.enter.weight.flatten(1), self.enter.bias)
        update = self.blocks[0](residual, None)
        for block in self.blocks[1:]:
            update = block(residual, update)
        y = (residual + update) @ self.leave.weight.flatten(1).T
        self.ops.add_bias(y, rows(x), self.leave.bias)
        return (picture(y, x),)
