"""Letting the model draw the frames that it is then trained on."""

from collections.abc import Sequence
from typing import Any

import torch
from cov_kernels import load_operators
from torch import Tensor

from ..devices import Precision
from ..lvm.config import Config
from ..lvm.decoder import Decoder
from ..lvm.window import PASS_ROWS


class _LiveWeights:
    """The weights of a transformers LLaMA as they are now, with peft's adapters added in."""

    dtype = torch.float16

    def __init__(self, model: Any) -> None:
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        modules = self._model.named_modules()
        shapes = {f"{name}.weight": module.weight.shape for name, module in modules if name.endswith("_proj")}
        shapes["model.embed_tokens.weight"] = (model.config.vocab_size, model.config.hidden_size)
        self.config = Config.read(model.config.to_dict(), shapes)

    def read(self, names: Sequence[str]) -> list[Tensor]:
        return [self._read(*name.rsplit(".", 1)) for name in names]

    def keep_in_memory(self) -> None:
        """They are."""

    def _read(self, path: str, kind: str) -> Tensor:
        module = self._model.get_submodule(path)
        tensor = getattr(module, kind).detach()
        return tensor + module.get_delta_weight("default") if kind == "weight" and hasattr(module, "lora_A") else tensor


def with_own_frames(model: Any, sentences: Tensor, drawn: int, num_codes: int) -> Tensor:
    """`sentences` [batch, length] with the last `drawn` codes replaced by the model's greedy ones.

    True intermediates carry detail of the true answer. A model trained on them learns to amplify that detail, and
    then amplifies its own errors when it generates.
    """
    decoder = Decoder(_LiveWeights(model), None, load_operators("auto", sentences.device), Precision(), num_codes)
    prompt = sentences[:, :-drawn]
    window = max(1, min(16, PASS_ROWS["cuda"] // len(prompt))) if prompt.is_cuda else 1  # A GPU has rows to spare.
    return torch.cat([prompt, decoder.generate(prompt, drawn, window=window)], 1)
