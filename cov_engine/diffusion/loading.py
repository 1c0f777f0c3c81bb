"""Opening a diffusers folder or hub repository."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from cov_kernels import Operators
from torch import Tensor

from ..checks import check_choice
from ..graphs import replayed
from ..lvm.tokenizer import Tokenizer, reduction
from ..preprocess import PREPROCESS_FILE, Preprocess
from ..runtimes.folder import Export
from ..runtimes.networks import ExportedNetwork
from ..source import Source
from ..weights import load_network, sign_fingerprint
from .fusing import fuse
from .networks import Networks
from .schedule import Schedule

Transform = Callable[[Tensor], Tensor]


def _diffusers(kind: str) -> Any:
    return getattr(importlib.import_module("diffusers"), kind)  # It takes seconds, which an export does not need.


def exported_networks(export: Export) -> Networks:
    codec: list[Transform] = [
        ExportedNetwork(export, name) if name in export["graphs"] else torch.clone
        for name in ("vae_encoder", "vae_decoder")
    ]
    preprocess, unet = Preprocess.of(export["preprocess"], export.folder), ExportedNetwork(export, "unet")
    return Networks(codec[0], codec[1], unet, preprocess, export["fingerprint"], export["stride"])


def load_schedule(source: Source) -> Schedule:
    # The first diffusers repositories keep every file at the top.
    return Schedule(source.json("scheduler/scheduler_config.json", "scheduler_config.json"))


def load_networks(source: Source, ops: Operators, dtype: torch.dtype, timesteps: int) -> Networks:
    parts = source.json("model_index.json") if source.find("model_index.json") else {}
    unet_folder = "unet" if source.find("unet/config.json") else ""
    settings = source.json("unet/config.json", "config.json")
    kind = check_choice("the denoiser", settings.get("_class_name"), ("UNet2DModel", "UNet2DConditionModel"))
    for option in ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim"):
        if settings.get(option):
            raise ValueError(f"the UNet of {source} has {option}={settings[option]!r}; chains take no such condition")

    # Before the UNet, so that the text encoder has left memory again by then.
    context = _empty_prompt(source, ops.device).to(dtype) if kind == "UNet2DConditionModel" else None
    unet = load_network(_diffusers(kind), source, unet_folder, dtype, ops.device)
    codec = next((name for name in ("vae", "vqvae") if name in parts), None)
    autoencoder = _load_autoencoder(source, codec, dtype, ops.device) if codec else None
    path = source.find(f"{codec}/{PREPROCESS_FILE}") if codec == "vqvae" else None
    return build_networks(unet, autoencoder, context, timesteps, ops, Preprocess.read(path) if path else None)


def build_networks(
    unet: Any,
    autoencoder: Any,
    context: Tensor | None,
    timesteps: int,
    ops: Operators,
    preprocess: Preprocess | None = None,
) -> Networks:
    """Takes over diffusers' models, which may be changed. `autoencoder` is None in pixel space."""
    encode, decode, factor, channels = _transforms(autoencoder, ops)
    if unet.config.in_channels != channels or unet.config.out_channels not in (channels, 2 * channels):
        raise ValueError(f"the UNet takes {unet.config.in_channels} channels, and its latents have {channels}")
    filters = (weight for _, weight in sorted(unet.named_parameters()) if weight.ndim == 4)
    fingerprint, dtype = sign_fingerprint(filters), unet.dtype
    fuse(unet, ops, timesteps, context)

    def predict(latents: Tensor, timestep: Tensor) -> Tensor:
        latents = latents.to(dtype, memory_format=torch.channels_last)
        conditions = () if context is None else (context.expand(latents.shape[0], -1, -1),)
        return unet(latents, timestep, *conditions).sample[:, :channels].contiguous()  # The rest are a variance.

    if preprocess is None:
        side = unet.config.sample_size or 64
        height, width = (side, side) if isinstance(side, int) else side
        preprocess = Preprocess((width * factor, height * factor))
    return Networks(encode, decode, replayed(predict, ops.device), preprocess, fingerprint, factor * reduction(unet))


def _empty_prompt(source: Source, device: torch.device) -> Tensor:
    from transformers import CLIPTextModel, CLIPTokenizer

    source.require("text_encoder/config.json")
    source.require("tokenizer/vocab.json", "tokenizer/tokenizer.json")
    encoder = load_network(CLIPTextModel, source, "text_encoder", torch.float32, device)
    tokenizer = CLIPTokenizer.from_pretrained(source.location, subfolder="tokenizer")
    length = min(tokenizer.model_max_length, encoder.config.max_position_embeddings)
    prompt = tokenizer("", padding="max_length", max_length=length, return_tensors="pt").to(device)
    mask = prompt.attention_mask if getattr(encoder.config, "use_attention_mask", False) else None
    return encoder(prompt.input_ids, attention_mask=mask)[0]


def _load_autoencoder(source: Source, folder: str, dtype: torch.dtype, device: torch.device) -> Any:
    named = source.json(f"{folder}/config.json").get("_class_name")
    kind = check_choice("the autoencoder", named, ("AutoencoderKL", "VQModel"))
    return load_network(_diffusers(kind), source, folder, torch.float32 if kind == "VQModel" else dtype, device)


def _transforms(model: Any, ops: Operators) -> tuple[Transform, Transform, int, int]:
    """Encoder, decoder, pixels along a latent's side, and latent channels."""
    if model is None:
        return torch.clone, torch.clone, 1, 3
    scale = model.config.scaling_factor
    if hasattr(model, "quantize"):
        codes = Tokenizer.of(model, Preprocess((0, 0)), ops)
        return (
            lambda pixels: codes.latents(pixels) * scale,
            lambda latents: codes.pixels(codes.quantise(latents / scale)),
            reduction(model),
            codes.codebook.shape[1],
        )
    shift, dtype = model.config.shift_factor or 0, fuse(model, ops).dtype
    return (
        lambda pixels: (
            (model.encode(pixels.to(dtype, memory_format=torch.channels_last)).latent_dist.mean.float() - shift) * scale
        ),
        lambda latents: model.decode(
            (latents / scale + shift).to(dtype, memory_format=torch.channels_last)
        ).sample.float(),
        reduction(model),
        model.config.latent_channels,
    )
