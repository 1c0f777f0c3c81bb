"""Code shards: a folder of chains as codes, with a manifest that says how they were made."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..diffusion.settings import ChainSettings
from ..files import read_versioned, remove_partials, replacing, write_versioned
from ..lvm.tokenizer import Tokenizer
from ..weights import map_tensors

MANIFEST = "shards.json"


@dataclass(frozen=True)
class Manifest:
    task: str
    tokenizer: str  # Fingerprints.
    denoiser: str | None
    preprocess: dict[str, Any]
    chains: ChainSettings
    data: str
    crops: int

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            raise FileNotFoundError(f"{folder} has no {MANIFEST}; make it with `cov-engine prepare`")
        stored = read_versioned(folder / MANIFEST)
        try:
            return cls(**{**stored, "chains": ChainSettings(**stored["chains"])})
        except (KeyError, TypeError) as error:
            raise ValueError(f"{folder / MANIFEST} has a missing or unknown field: {error}") from None

    def require(self, folder: Path, wanted: Mapping[str, Any]) -> None:
        """Refuse the shards in `folder`, whose manifest this is, unless these fields have these values."""
        found = json.loads(json.dumps(asdict(self)))
        for name, value in json.loads(json.dumps(wanted)).items():
            if found[name] != value:
                raise ValueError(f"the shards in {folder} were made with {name} {found[name]}, not {value}")


def describe_tokenizer(tokenizer: Tokenizer) -> dict[str, Any]:
    return {"tokenizer": tokenizer.fingerprint(), "preprocess": asdict(tokenizer.preprocess)}


def _shard_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-*.safetensors"))


class ShardWriter:
    """Each shard appears whole and names the items in it, so the shards alone say what is left to do."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        files = _shard_files(folder)
        if files:
            Manifest.read(folder).require(folder, asdict(manifest))
        else:
            write_versioned(folder / MANIFEST, asdict(manifest))
        remove_partials(folder)
        self._folder = folder
        self._number = int(files[-1].stem.removeprefix("shard-")) if files else 0
        self.done = {name for path in files for name in item_names(path)}

    def write(self, names: Sequence[str], codes: Tensor) -> None:
        """`codes` is [items x crops, frames, 256]."""
        self._number += 1
        with replacing(self._folder / f"shard-{self._number:07d}.safetensors") as partial:
            save_file({"codes": codes.int()}, partial, {"items": json.dumps(list(names))})


def item_names(shard: Path) -> list[str]:
    try:
        with safe_open(shard, "pt") as file:
            return json.loads(file.metadata()["items"])
    except SafetensorError as error:
        raise ValueError(f"{shard} is damaged ({error}); delete it and run `prepare` again") from None


def read_shards(folders: Sequence[Path], tokenizer: Tokenizer) -> tuple[Manifest, Tensor]:
    """Every chain of these folders, as codes [chains, frames, 256]."""
    manifest, parts = Manifest.read(folders[0]), []
    shared = {name: asdict(manifest)[name] for name in ("task", "denoiser", "chains")} | describe_tokenizer(tokenizer)
    for folder in folders:
        Manifest.read(folder).require(folder, shared)
        if not _shard_files(folder):
            raise ValueError(f"{folder} holds no shards")
        parts += [map_tensors(path)["codes"].clone() for path in _shard_files(folder)]
    return manifest, torch.cat(parts)
