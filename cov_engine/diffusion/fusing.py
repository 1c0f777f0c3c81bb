"""Putting the fused blocks into a diffusers network, where its settings are the ones that they compute."""

from typing import Any

import torch
from cov_kernels import Operators
from torch import Tensor, nn

from .fused import Convolution, GroupNorm, Resnet, Transformer, Upsampler


class _Unchanged(nn.Module):
    def forward(self, x: Tensor, *_: Any) -> Tensor:
        return x


def _named(network: nn.Module, kind: str) -> dict[str, Any]:
    return {name: module for name, module in network.named_modules() if type(module).__name__ == kind}


def _plain_resnet(block: Any) -> bool:
    unusual = block.up or block.down or block.output_scale_factor != 1 or block.skip_time_act
    return not unusual and block.time_embedding_norm != "scale_shift" and isinstance(block.nonlinearity, nn.SiLU)


def _plain_transformer(module: Any) -> bool:
    config = module.config
    unusual = config.only_cross_attention or config.double_self_attention or config.attention_bias
    kinds = config.norm_type, config.activation_fn, config.attention_type
    return not unusual and kinds == ("layer_norm", "geglu", "default")


def fuse(network: Any, ops: Operators, timesteps: int = 0, context: Tensor | None = None) -> Any:
    """Change a UNet, for `timesteps` from 0 and the prompt `context`, or an autoencoder, in place."""
    if ops.fuses_networks and (not ops.convolves or network.dtype == torch.float32):
        _replace_blocks(network, ops, timesteps, context)
    return network.to(memory_format=torch.channels_last)


def _replace_blocks(network: Any, ops: Operators, timesteps: int, context: Tensor | None) -> None:
    resnets = _named(network, "ResnetBlock2D")
    if not all(map(_plain_resnet, resnets.values())):
        return
    if timesteps and not _tabulate_time(network, list(resnets.values()), timesteps):
        return

    start = 0
    for name in list(resnets):
        block = resnets.pop(name)
        network.set_submodule(name, Resnet(block, ops, slice(start, start := start + block.conv1.out_channels)))
    for name, module in _named(network, "Transformer2DModel").items():
        if context is not None and _plain_transformer(module):
            network.set_submodule(name, Transformer(module, ops, context))
    for part in (network,) if timesteps else (network.encoder, network.decoder):
        if isinstance(part.conv_norm_out, nn.GroupNorm) and isinstance(part.conv_act, nn.SiLU):
            part.conv_norm_out, part.conv_act = GroupNorm(part.conv_norm_out, ops), _Unchanged()
    if ops.convolves:
        _replace_convolutions(network, ops)


def _replace_convolutions(network: nn.Module, ops: Operators) -> None:
    # By name, so that each old weight is freed as its copy is made.
    for name in list(_named(network, "Conv2d")):
        conv: Any = network.get_submodule(name)
        shape = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
        if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
            network.set_submodule(name, Convolution(conv, ops))
    for name, module in _named(network, "Upsample2D").items():
        if isinstance(getattr(module, "conv", None), Convolution) and module.interpolate and module.norm is None:
            network.set_submodule(name, Upsampler(module.conv))


def _tabulate_time(unet: Any, resnets: list[Any], timesteps: int) -> bool:
    """Make the time embedding a lookup of what each ResNet block adds, if nothing else reads it."""
    config = unet.config
    blocks = (*config.down_block_types, *config.up_block_types, config.get("mid_block_type") or "")
    known = ("DownBlock2D", "UpBlock2D", "UNetMidBlock2D", "UNetMidBlock2DCrossAttn", "")
    if (
        config.time_embedding_type != "positional"
        or config.resnet_time_scale_shift != "default"
        or config.get("time_embedding_act_fn")
        or config.get("encoder_hid_dim")
        or any(block.removeprefix("Cross").removeprefix("Attn") not in known for block in blocks)
    ):
        return False
    times = unet.time_proj(torch.arange(timesteps, device=unet.device)).to(unet.dtype)
    times = nn.functional.silu(unet.time_embedding(times))
    table = torch.cat([block.time_emb_proj(times) + block.conv1.bias for block in resnets], 1)
    unet.time_proj, unet.time_embedding = nn.Embedding.from_pretrained(table), _Unchanged()
    return True
