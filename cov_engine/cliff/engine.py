"""The fast path from pixels to a box and class logits for each proposal."""

import copy
from functools import partial

import torch
from cov_kernels import Operators
from torch import Tensor
from torch.nn import functional

from ..checks import non_finite_error
from ..graphs import replayed
from .head import class_logits
from .layers import convert
from .model import Cliff, Size, propose

CPU_CHUNK = 64  # Regions in one pass of res5, so that its activations stay in the processor's cache.


class Engine:
    """A converted copy of a model. Later changes to the model do not reach it."""

    def __init__(self, model: Cliff, ops: Operators, dtype: torch.dtype) -> None:
        self.backend, self.device = ops.name, ops.device
        self._activations = ops.activation_dtype(dtype)
        self._model = copy.deepcopy(model).requires_grad_(False)
        times = self._model.head.ddpm_module.time_terms().to(ops.device, self._activations)
        convert(self._model, ops, dtype).to(ops.device)
        self._diffuse = replayed(partial(self._model.head, ops, times), ops.device)

    def __call__(self, pixels: Tensor, vectors: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """RGB bytes [height, width, 3], unit class vectors and [DRAWS, most proposals, WIDTH], all on the device."""
        size = (pixels.shape[0], pixels.shape[1])
        features = self.features(pixels)
        proposals = self.proposals(features, size, noise.shape[1])
        if not len(proposals):
            return proposals, vectors.new_empty(0, len(vectors))
        regions = self.regions(features, proposals)
        return self._model.roi_heads.box_predictor.refine(regions, proposals, size), self.head(regions, vectors, noise)

    def features(self, pixels: Tensor) -> Tensor:
        return self._model.backbone(pixels)

    def proposals(self, features: Tensor, size: Size, most: int) -> Tensor:
        anchors, objectness, deltas = self._model.proposal_generator(features)
        finite = (objectness.sum() + deltas.sum()).isfinite()  # Read after NMS, which waits for the device anyway.
        proposals = propose(anchors, objectness, deltas, size, most)
        if not finite:
            raise non_finite_error("the proposal network's output")
        return proposals

    def regions(self, features: Tensor, proposals: Tensor) -> Tensor:
        chunk = CPU_CHUNK if self.device.type == "cpu" else None
        return self._model.roi_heads(features, proposals, chunk).to(self._activations)

    def head(self, regions: Tensor, vectors: Tensor, noise: Tensor) -> Tensor:
        count = len(regions)
        if self.device.type == "cuda":  # One graph serves every photo, however many proposals it has.
            regions = functional.pad(regions, (0, 0, 0, noise.shape[1] - count))
        return class_logits(self._diffuse(regions, noise[:, : len(regions)])[:count], vectors)
