"""CLIP's two encoders, loaded only when they are needed."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from ..checks import first_line
from ..devices import running_on
from ..files import PathLike
from ..source import Source
from ..weights import load_network
from .head import WIDTH

PROMPT = "a photo of a {}"
BATCH = 64


class Clip:
    """A transformers `CLIPModel` from a folder or the hub. Its vectors are unit rows on the CPU."""

    def __init__(self, location: PathLike, device: torch.device) -> None:
        self.source, self._device = Source(location), device

    @cached_property
    def _parts(self) -> tuple[Any, Any]:
        from transformers import CLIPModel, CLIPProcessor

        width = self.source.json("config.json").get("projection_dim", WIDTH)
        if width != WIDTH:
            raise ValueError(f"{self.source} makes vectors of {width} numbers, and CLIFF's have {WIDTH} (ViT-B/32)")
        self.source.require("tokenizer.json", "vocab.json")  # Without one, transformers makes an empty tokenizer.
        try:
            processor = CLIPProcessor.from_pretrained(self.source.location)
        except OSError as error:
            raise ValueError(f"cannot load CLIP's processor from {self.source}: {first_line(error)}") from error
        return load_network(CLIPModel, self.source, "", torch.float32, self._device), processor

    def texts(self, names: Sequence[str]) -> Tensor:
        model, processor = self._parts
        found = []
        for start in range(0, len(names), BATCH):
            batch = names[start : start + BATCH]
            tokens = processor.tokenizer([PROMPT.format(name) for name in batch], padding=True, return_tensors="pt")
            if tokens["input_ids"].shape[1] > (most := model.config.text_config.max_position_embeddings):
                raise ValueError(f"the name {max(batch, key=len)!r:.80} is longer than CLIP's {most} tokens")
            found.append(self._encode(model.text_model, model.text_projection, tokens))
        return torch.cat(found)

    def images(self, crops: Sequence[Image.Image]) -> Tensor:
        model, processor = self._parts
        pixels = processor.image_processor(list(crops), return_tensors="pt")
        return self._encode(model.vision_model, model.visual_projection, pixels)

    def _encode(self, encoder: Any, projection: Any, inputs: Any) -> Tensor:
        with running_on(self._device):
            return functional.normalize(projection(encoder(**inputs.to(self._device)).pooler_output), dim=1).cpu()
