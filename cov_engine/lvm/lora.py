"""A peft LoRA folder, checked against the model and merged into its weights in float32."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..checks import summarise
from ..source import Source
from ..weights import map_tensors, require_names
from .config import EMBEDDING, HEAD, Config

# Options that merging follows, or that only matter in training. Any other one that is switched on is a variant
# with arithmetic of its own, including those that peft adds later.
UNDERSTOOD = frozenset({
    "alpha_pattern", "auto_mapping", "corda_config", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_bias", "modules_to_save",
    "rank_pattern", "runtime_config", "target_modules", "use_rslora",
})  # fmt: skip
# The others (PiSSA, OLoRA, LoftQ, CorDA) also change the base weights, and the folder does not hold that change.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    def __init__(self, source: Source, config: Config) -> None:
        self.source = source
        self._settings = source.json("adapter_config.json")
        self._refuse_variants()
        tensors = map_tensors(source.require("adapter_model.safetensors", "adapter_model.bin"))
        tensors = {name.removeprefix("base_model.model."): tensor.clone() for name, tensor in tensors.items()}
        if damaged := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise ValueError(f"the adapter {source} has NaN or infinity in {summarise(damaged)}")

        shapes = config.shapes() | {f"{HEAD}.weight": (config.vocabulary, config.hidden)}
        self._products: dict[str, tuple[Tensor, Tensor, float]] = {}  # Each adds scale x left @ right.
        for name, shape in shapes.items():
            if len(shape) == 2 and self._targets(name.removesuffix(".weight")):
                self._take_module(name.removesuffix(".weight"), shapes, tensors)
        if not self._products:
            raise ValueError(f"the adapter {source} targets no module of this model")

        # What is left replaces whole weights: trained biases, `modules_to_save`, and saved embeddings.
        self._whole = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
        saved = tuple(f"{module}.weight" for module in self._settings.get("modules_to_save") or ())
        expected = [name for name in shapes if name in self._whole or name.endswith(saved)]
        require_names(f"the adapter {source}", self._whole, expected)
        for name, tensor in self._whole.items():
            self._require_shape(name, tensor, shapes[name])

    def changes(self, name: str) -> bool:
        return name in self._products or name in self._whole

    def merge(self, name: str, weight: Tensor, device: torch.device) -> Tensor:
        """`weight` as the adapter leaves it. The caller rounds it to its precision, once."""
        weight = self._whole.get(name, weight)
        if name not in self._products:
            return weight
        left, right, scale = self._products[name]
        merged = weight.to(device).to(torch.float32, copy=True)
        merged.view(len(left), -1).addmm_(left.to(device).float(), right.to(device).float(), alpha=scale)
        return merged

    def _refuse_variants(self) -> None:
        for option, value in self._settings.items():
            switched_on = value is True or (isinstance(value, list | dict) and value)
            if (
                (switched_on and option not in UNDERSTOOD)
                or (option == "peft_type" and value != "LORA")
                or (option == "init_lora_weights" and value not in PLAIN_STARTS)
            ):
                raise ValueError(f"the adapter {self.source} has {option}={value!r}, which cannot be merged")

    def _targets(self, module: str) -> bool:
        """peft's rules for which modules carry an adapter."""

        def matches(option: str) -> bool:
            wanted = self._settings.get(option) or ()
            if isinstance(wanted, str):
                return bool(re.fullmatch(wanted, module)) or (wanted == "all-linear" and module.endswith("_proj"))
            return any(f".{module}".endswith(f".{ending}") for ending in wanted)

        if matches("exclude_modules") or matches("modules_to_save") or not matches("target_modules"):
            return False
        layers = self._settings.get("layers_to_transform")
        if layers in (None, []) or module in self._settings["target_modules"]:
            return True
        return any(f".layers.{layer}." in module for layer in (layers if isinstance(layers, list) else [layers]))

    def _for_module(self, module: str, patterns: str, default: str) -> Any:
        found = self._settings.get(patterns) or {}
        matching = (value for pattern, value in found.items() if re.match(rf"(.*\.)?({pattern})$", module))
        return next(matching, self._settings.get(default, 8))

    def _take_module(self, module: str, shapes: Mapping[str, tuple[int, ...]], tensors: dict[str, Tensor]) -> None:
        rank, alpha = (
            self._for_module(module, "rank_pattern", "r"),
            self._for_module(module, "alpha_pattern", "lora_alpha"),
        )
        scale = alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

        def take(part: str, *shape: int) -> Tensor:
            name = f"{module}.{part}"
            if name not in tensors:
                raise ValueError(f"the adapter {self.source} lacks the weight {name}")
            self._require_shape(name, tensors[name], shape)
            return tensors.pop(name)

        rows, columns = shapes[f"{module}.weight"]
        if module == EMBEDDING:
            left, right = take("lora_embedding_A", rank, rows).T, take("lora_embedding_B", columns, rank).T
        else:
            left, right = take("lora_B.weight", rows, rank), take("lora_A.weight", rank, columns)
        self._products[f"{module}.weight"] = left, right, scale
        if self._settings.get("lora_bias") and f"{module}.bias" in shapes:
            self._products[f"{module}.bias"] = take("lora_B.bias", rows)[:, None], torch.ones(1, 1), scale

    def _require_shape(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise ValueError(
                f"{name} in the adapter {self.source} has shape {tuple(tensor.shape)}, and this model needs {shape}: "
                "it was tuned for another base model"
            )
