"""A LLaMA's weights, read a few at a time so that loading never holds a second copy."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from ..devices import DTYPES
from ..source import Source
from ..weights import map_tensors, require_names, sign_fingerprint, weight_files
from .config import EMBEDDING, HEAD, Config


class Weights(Protocol):
    config: Config
    dtype: torch.dtype

    def read(self, names: Sequence[str]) -> list[Tensor]: ...

    def keep_in_memory(self) -> None: ...


class Checkpoint:
    """A transformers folder: safetensors or `.bin`, whole or sharded."""

    def __init__(self, source: Source) -> None:
        settings = source.json("config.json")
        self._files: dict[str, Path] = {}
        self._kept: dict[str, Tensor] = {}
        shapes, dtypes = {}, {}
        for path in weight_files(source, "model.safetensors", "pytorch_model.bin"):
            for name, tensor in map_tensors(path).items():
                if not name.endswith("rotary_emb.inv_freq"):
                    self._files[name], shapes[name], dtypes[name] = path, tuple(tensor.shape), tensor.dtype
        try:
            self.config = Config.read(settings, shapes)
        except ValueError as error:
            raise ValueError(f"cannot open {source}: {error}") from None

        expected = self.config.shapes()
        require_names(source, shapes, expected)
        for name, shape in expected.items():
            if shapes[name] != shape:
                raise ValueError(f"{name} in {source} has shape {shapes[name]}, where the other weights imply {shape}")
            if dtypes[name] not in DTYPES.values():
                raise ValueError(f"{name} in {source} is {dtypes[name]}, not float32, float16 or bfloat16")
        stored = {dtypes[name] for name in expected if name.endswith("_proj.weight")}
        self.dtype = stored.pop() if len(stored) == 1 else torch.float32

    def read(self, names: Sequence[str]) -> list[Tensor]:
        """Tensors that may be backed by their file: copy what is to last, and change none."""
        if self.config.tied:
            names = [name.replace(HEAD, EMBEDDING) for name in names]
        if self._kept:
            return [self._kept[name] for name in names]
        tensors: dict[str, Tensor] = {}
        for path in {self._files[name] for name in names}:
            tensors |= map_tensors(path, [name for name in names if self._files[name] == path])
        return [tensors[name] for name in names]

    def fingerprint(self) -> str:
        """Tells this model from others of its shape, in any precision."""
        names = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, self.config.layers - 1)]
        return sign_fingerprint(self.read(names))

    def keep_in_memory(self) -> None:
        self._kept = self._kept or {name: self.read([name])[0].clone() for name in self._files}


class RandomWeights:
    """Seeded weights of a trained model's scale, made on the device when asked for."""

    dtype = torch.bfloat16

    def __init__(self, config: Config, device: torch.device, seed: int) -> None:
        self.config, self._shapes, self._device, self._seed = config, config.shapes(), device, seed

    def read(self, names: Sequence[str]) -> list[Tensor]:
        return [self._make(name) for name in names]

    def keep_in_memory(self) -> None:
        """There are no files to become independent of."""

    def _make(self, name: str) -> Tensor:
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        centre = 1 if name.endswith("norm.weight") else 0
        tensor = torch.empty(self._shapes[name], dtype=self.dtype, device=self._device)
        return tensor.uniform_(centre - 0.035, centre + 0.035, generator=generator)
