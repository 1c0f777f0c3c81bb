"""LVM's and DeLVM's published VQGAN, opened as diffusers' VQModel by renaming its weights."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..source import Source
from ..weights import fill, map_tensors


def _renamed(name: str, levels: int) -> str:
    name = re.sub(r"\.up\.(\d+)\.", lambda level: f".up_blocks.{levels - 1 - int(level[1])}.", name)
    name = re.sub(r"\.mid\.block_(\d)\.", lambda block: f".mid_block.resnets.{int(block[1]) - 1}.", name)
    for old, new in (
        (".down.", ".down_blocks."),
        (".block.", ".resnets."),
        (".downsample.", ".downsamplers.0."),
        (".upsample.", ".upsamplers.0."),
        (".nin_shortcut.", ".conv_shortcut."),
        (".norm_out.", ".conv_norm_out."),
    ):
        name = name.replace(old, new)
    return name


def vq_model(widths: Sequence[int], depth: int, latent: int, codes: int, code_size: int) -> Any:
    from diffusers import VQModel

    return VQModel(
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        block_out_channels=widths,
        layers_per_block=depth,
        latent_channels=latent,
        vq_embed_dim=code_size,
        num_vq_embeddings=codes,
        mid_block_add_attention=False,
        scaling_factor=1.0,
    )


def load_vqgan(source: Source, settings: Mapping[str, Any], device: torch.device) -> Any:
    files = ("pytorch_model.safetensors", "model.safetensors", "pytorch_model.bin")
    stored = map_tensors(source.require(*files))
    if any(".attn" in name for name in stored):
        raise ValueError(f"the VQGAN {source} has attention layers; only LVM's and DeLVM's, which have none, open")
    try:
        widths = [settings["hidden_channels"] * factor for factor in settings["channel_mult"]]
        codes, code_size = stored["quantize.embedding.weight"].shape
        latent = len(stored["encoder.conv_out.weight"])
        with torch.device("meta"):
            model = vq_model(widths, settings["num_res_blocks"], latent, codes, code_size)
    except KeyError as error:
        raise ValueError(f"the VQGAN {source} lacks {error}") from None

    fill(model, {_renamed(name, len(widths)): tensor for name, tensor in stored.items()}, source, device)
    return model.requires_grad_(False).eval()
