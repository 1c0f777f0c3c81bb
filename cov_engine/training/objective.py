"""The loss: the next code, on the frames that the model is to draw."""

from typing import Any

import torch
from torch import Tensor, nn

from .rollout import with_own_frames
from .sentences import IGNORED

NEIGHBOURS = 12
DISTANCE_FLOOR = 0.02  # Of the codebook's variance. Sentences that are already this close gain little more.


class NextCode(nn.Module):
    """Cross-entropy for a transformers LLaMA, with three additions that small models need.

    own_frames: the input holds the frames that the model draws, not the true ones. The labels stay true.
    soft_labels: a label is shared among the codes that look most like it.
    distance_weight: adds the log of the expected squared distance from the drawn code to the true one. The likeliest
        code tends to be an extreme one, because those cover more pictures; this makes it the one in the middle.
    """

    near: Tensor
    shares: Tensor
    vectors: Tensor

    def __init__(
        self,
        model: Any,
        codebook: Tensor,
        own_frames: bool = False,
        soft_labels: bool = False,
        distance_weight: float = 0,
    ) -> None:
        super().__init__()
        self.model, self.own_frames, self.distance_weight = model, own_frames, distance_weight
        near, shares = torch.arange(len(codebook))[:, None], torch.ones(len(codebook), 1)
        if soft_labels:
            distances, near = torch.cdist(codebook, codebook).topk(min(NEIGHBOURS, len(codebook)), largest=False)
            shares = (-(distances / distances[:, 1].median().clamp(min=1e-9)).square()).softmax(1)
        self.register_buffer("near", near, persistent=False)
        self.register_buffer("shares", shares, persistent=False)
        self.register_buffer("vectors", codebook / codebook.var(0).sum().sqrt(), persistent=False)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        counted = labels != IGNORED
        if self.own_frames:
            inputs = with_own_frames(self.model, inputs, int(counted[0].sum()), len(self.vectors))
        hidden = self.model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state[counted]
        wanted = labels[counted]
        with torch.autocast(inputs.device.type, enabled=False):  # Neighbouring codes differ by less than bf16 resolves.
            likelihoods = self.model.get_output_embeddings()(hidden.float()).log_softmax(1)
            loss = -(likelihoods.gather(1, self.near[wanted]) * self.shares[wanted]).sum(1).mean()
            if self.distance_weight:
                distances = self._expected_distance(likelihoods, wanted).view(len(inputs), -1).mean(1)
                loss = loss + self.distance_weight * (distances / DISTANCE_FLOOR).log1p().mean()
        return loss

    def _expected_distance(self, likelihoods: Tensor, wanted: Tensor) -> Tensor:
        # The floor keeps subnormal numbers, which are slow on CPUs, out of the products.
        chances = likelihoods[:, : len(self.vectors)].clamp(min=-30).exp()
        squares = self.vectors.square().sum(1, keepdim=True)
        moments = chances @ torch.cat([squares, self.vectors], 1)
        return moments[:, 0] - 2 * (moments[:, 1:] * self.vectors[wanted]).sum(1) + squares[wanted, 0]
