"""Pictures to codes and back, through diffusers' VQModel in float32."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from cov_kernels import Operators
from PIL import Image
from torch import Tensor

from ..checks import check_choice, check_int
from ..devices import Device, pick_device, running_on
from ..diffusion.fusing import fuse
from ..files import PathLike
from ..graphs import replayed
from ..images import ImageLike, load_image
from ..preprocess import PREPROCESS_FILE, Preprocess, require_finite
from ..runtimes.folder import open_part
from ..runtimes.networks import ExportedNetwork
from ..source import Source
from ..spans import span
from ..weights import load_network, map_tensors
from .config import FRAME
from .vqgan import load_vqgan

GRID = 16
CODEBOOK_FILE = "codebook.safetensors"

Network = Callable[[Tensor], Tensor]


def reduction(autoencoder: Any) -> int:
    """Pixels along the side of one latent."""
    return 2 ** (len(autoencoder.config.block_out_channels) - 1)


def _encode(model: Any, pixels: Tensor) -> Tensor:
    return model.encode(pixels).latents


def _decode(model: Any, codes: Tensor) -> Tensor:
    vectors = model.quantize.embedding(codes).permute(0, 3, 1, 2)
    return model.decoder(model.post_quant_conv(vectors), vectors if model.config.norm_type == "spatial" else None)


class Tokenizer:
    def __init__(
        self, codebook: Tensor, encode: Network, decode: Network, preprocess: Preprocess, ops: Operators
    ) -> None:
        """`encode` takes pixels to latents, and `decode` codes to pixels."""
        self.codebook, self.num_codes, self.preprocess = codebook, len(codebook), preprocess
        self._encode, self.pixels, self._ops = encode, decode, ops
        self._packed = ops.pack_codebook(codebook)

    @classmethod
    def of(cls, model: Any, preprocess: Preprocess, ops: Operators) -> "Tokenizer":
        """Takes over a VQModel, which may be changed."""
        fuse(model, ops)
        encode, decode = (replayed(partial(each, model), ops.device) for each in (_encode, _decode))
        return cls(model.quantize.embedding.weight.detach(), encode, decode, preprocess, ops)

    @classmethod
    def from_pretrained(
        cls, folder: PathLike, family: str = "lvm", device: Device = "cpu", backend: str = "auto"
    ) -> "Tokenizer":
        """Open a diffusers VQModel, a VQGAN in LVM's layout, or an export.

        The two families publish the same network and prepare pictures differently, so `family` (`lvm` or `delvm`)
        says which. A `preprocess.json` in the folder overrides it.
        """
        delvm = check_choice("family", family, ("lvm", "delvm")) == "delvm"
        source = Source(folder)
        ops, export = open_part(source, "tokenizer", backend, pick_device(device))
        if export:
            codebook = map_tensors(Source(export.folder).require(CODEBOOK_FILE))["codebook"].to(ops.device, copy=True)
            encode, decode = (ExportedNetwork(export, name) for name in ("vq_encoder", "vq_decoder"))
            return cls(codebook, encode, decode, Preprocess.of(export["preprocess"], source), ops)

        from diffusers import VQModel  # It takes seconds, which an export does not need to spend.

        settings = source.json("config.json")
        published = "channel_mult" in settings
        if published:
            model = load_vqgan(source, settings, ops.device)
        elif settings.get("_class_name") == "VQModel":
            model = load_network(VQModel, source, "", torch.float32, ops.device)
        else:
            raise ValueError(f"{source} holds neither a diffusers VQModel nor a VQGAN in LVM's layout")

        size = (GRID * reduction(model),) * 2
        if path := source.find(PREPROCESS_FILE):
            preprocess = Preprocess.read(path)
            if preprocess.size != size:
                raise ValueError(f"{path} gives the size {preprocess.size}, and a {GRID}x{GRID} grid needs {size}")
        elif published:
            preprocess = Preprocess(size, delvm, "bilinear" if delvm else "bicubic", signed=False, truncate=True)
        else:
            preprocess = Preprocess(size)
        return cls.of(model, preprocess, ops)

    def fingerprint(self) -> str:
        """Names the codebook, so that codes and adapters made with another one can be refused."""
        return hashlib.sha256(self.codebook.cpu().numpy().astype("<f4").tobytes()).hexdigest()[:16]

    def encode(self, images: Sequence[ImageLike], batch_size: int = 1) -> Tensor:
        """int64 [len(images), 256], on the CPU.

        One at a time by default: convolutions round differently in a batch, which flips codes near a tie.
        """
        codes = torch.empty(len(images), FRAME, dtype=torch.int64)
        with running_on(self._ops.device), span("tokenizer encode", self._ops.device):
            for at in range(0, len(images), check_int("batch_size", batch_size, 1)):
                pixels = self.preprocess.to_tensor([load_image(image) for image in images[at : at + batch_size]])
                codes[at : at + batch_size] = self.quantise(self.latents(pixels)).flatten(1)
        return codes

    def decode(self, codes: Any) -> list[Image.Image]:
        """Pictures at the model's size, from codes [frames, 256]."""
        codes = torch.as_tensor(codes)
        if codes.ndim != 2 or codes.shape[1] != FRAME or codes.is_floating_point() or not len(codes):
            raise ValueError(f"codes must be [frames, {FRAME}] integers, not {list(codes.shape)} {codes.dtype}")
        codes = codes.long()
        if len(outside := codes[(codes < 0) | (codes >= self.num_codes)]):
            raise ValueError(f"the code {int(outside[0])} is outside 0 to {self.num_codes - 1}")
        with running_on(self._ops.device), span("tokenizer decode", self._ops.device):
            grids = codes.reshape(-1, GRID, GRID).to(self._ops.device)
            return [image for grid in grids.split(1) for image in self.preprocess.to_images(self.pixels(grid))]

    def latents(self, pixels: Tensor) -> Tensor:
        return self._encode(pixels.to(self._ops.device))

    def quantise(self, latents: Tensor) -> Tensor:
        """Latents [B, C, H, W] to their nearest codes [B, H, W]."""
        require_finite(latents, "the tokenizer's latent")
        vectors = latents.permute(0, 2, 3, 1).contiguous()
        codes = torch.empty(vectors.shape[:3], dtype=torch.int32, device=vectors.device)
        self._ops.nearest_code(vectors.flatten(0, 2), self._packed, codes.view(-1))
        return codes
