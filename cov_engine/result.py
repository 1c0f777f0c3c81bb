"""What a pipeline returns."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from .diffusion.chain import Chain


@dataclass(frozen=True)
class Result:
    image: Image.Image  # The answer, at the query's size.
    frames: list[Image.Image]  # The intermediates and the answer, at the model's size.
    tokens: np.ndarray  # Their codes, [frames, 256].
    query: Image.Image  # As the model saw it.
    passes: int  # Decoder passes after prefill, shared by a batch.
    timings: dict[str, float]  # Seconds for each stage, of the whole batch.

    @property
    def chain(self) -> Chain:
        return Chain([self.query, *self.frames])
