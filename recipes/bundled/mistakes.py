"""Noise for the first steps of pre-training, while the model's own frames would still be no use to it."""

import numpy as np
import torch
from cov_kernels import load_operators
from torch import Tensor

from cov_engine.lvm.config import FRAME
from cov_engine.lvm.tokenizer import GRID


class Mistakes:
    """Spoils the drawn frames in a sentence's input, as the model's own errors will when it generates.

    A model that has only seen true frames leans on the codes just before, and drifts once one of them is wrong.
    """

    def __init__(self, codebook: Tensor) -> None:
        self._codebook = codebook
        self._ops = load_operators("auto", torch.device("cpu"))
        self._packed = self._ops.pack_codebook(self._codebook)

    def __call__(self, rng: np.random.Generator, sentences: Tensor) -> Tensor:
        vectors = self._codebook[sentences[:, -1]]
        source, drawn = vectors[:, :1], vectors[:, 1:]
        batch, frames, _, width = drawn.shape

        def normal(*shape: int) -> Tensor:
            return torch.from_numpy(rng.standard_normal(shape, np.float32))

        def uniform(*shape: int) -> Tensor:
            return torch.from_numpy(rng.random(shape, np.float32))

        # Three kinds: a frame too far or not far enough along the chain, a slow drift, and single wrong codes.
        coarse = torch.nn.functional.interpolate(normal(batch * frames, width, 3, 3), GRID, mode="bilinear")
        drift = coarse.view(batch, frames, width, FRAME).mT
        noise = (0.15 * drift + 0.3 * normal(*drawn.shape)) * uniform(batch, frames, 1, 1) * self._codebook.std()
        overshoot = 0.15 * (normal(batch, 1, 1, 1) + 0.5 * normal(batch, frames, 1, 1)) * (drawn - source)
        codes = torch.empty(batch * frames * FRAME, dtype=torch.int32)
        self._ops.nearest_code((drawn + (noise + overshoot)).view(-1, width), self._packed, codes)

        # Some frames are also partly the frame before, which is what window decoding first guesses.
        share = uniform(batch, frames, 1) * (uniform(batch, frames, 1) < 0.25)
        spoilt = sentences.clone()
        spoilt[:, -1, 1:] = sentences[:, -1, :-1].where(
            uniform(batch, frames, FRAME) < share, codes.view(batch, frames, -1)
        )
        return spoilt
