"""Reading tensors from safetensors and PyTorch files, without running code and without holding whole files."""

import hashlib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from .checks import first_line, summarise
from .files import read_json
from .source import Source


def map_tensors(path: Path, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """Tensors backed by the file. What has been read of it leaves the process's memory with the last of them."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {name: file.get_tensor(name) for name in names or file.keys()}
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        if isinstance(tensors.get("model"), dict):  # As detectron2 saves it, beside the optimiser's state.
            tensors = tensors["model"]
        return {name: tensors[name].detach() for name in names or tensors}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = "it holds more than tensors" if "Weights only" in str(error) else first_line(error)
        raise ValueError(f"{path} is damaged or is not a file of weights: {cause}") from error


def weight_files(source: Source, *names: str) -> list[Path]:
    """The first of these checkpoints that exists, whole or in shards."""
    path = source.require(*(name + ending for name in names for ending in ("", ".index.json")))
    if path.suffix != ".json":
        return [path]
    return [source.require(shard) for shard in sorted(set(read_json(path).get("weight_map", {}).values()))]


def require_names(what: object, found: Collection[str], expected: Collection[str]) -> None:
    if missing := set(expected) - set(found):
        raise ValueError(f"{what} lacks the weights {summarise(missing)}")
    if extra := set(found) - set(expected):
        raise ValueError(f"{what} has weights that its config leaves no place for: {summarise(extra)}")


def fill(module: nn.Module, tensors: dict[str, Tensor], origin: object, device: torch.device | None = None) -> None:
    """Give a module float32 copies of exactly the weights that it has places for."""
    places = module.state_dict()
    require_names(origin, tensors, places)
    for name, place in places.items():
        if tensors[name].shape != place.shape:
            raise ValueError(f"{origin} has {name} of shape {list(tensors[name].shape)}, not {list(place.shape)}")
    module.load_state_dict({name: tensors[name].to(device, torch.float32, copy=True) for name in places}, assign=True)


def load_network(kind: Any, source: Source, subfolder: str, dtype: torch.dtype, device: torch.device) -> Any:
    """A diffusers or transformers model. Both only warn about a missing weight, and leave it random."""
    try:
        model, report = kind.from_pretrained(
            source.location, subfolder=subfolder, torch_dtype=dtype, output_loading_info=True
        )
    except (OSError, RuntimeError) as error:
        raise ValueError(f"cannot load {kind.__name__} from {source}/{subfolder}: {first_line(error)}") from error
    require_names(f"{source}/{subfolder}", report["unexpected_keys"], report["missing_keys"])
    return model.requires_grad_(False).eval().to(device)


def sign_fingerprint(weights: Iterable[Tensor]) -> str:
    """Signs survive a change of precision, and those of each weight's first rows tell models apart."""
    signs = torch.cat([weight[:8].signbit().flatten() for weight in weights])
    return hashlib.sha256(signs.cpu().numpy().tobytes()).hexdigest()[:16]
