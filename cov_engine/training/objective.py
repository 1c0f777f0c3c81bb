"""The loss: the next code, on the frames that the model is to draw."""

from typing import Any

import torch
from torch import Tensor, nn

from .rollout import with_own_frames
from .sentences import IGNORED

NEIGHBOURS = 12


class NextCode(nn.Module):
    """Cross-entropy for a transformers LLaMA.

    With `soft_labels`, a label is shared among the codes that look most like it. A picture has many spellings, and
    the likeliest code is then the one in the middle of them. With `own_frames`, the input holds the frames that the
    model draws and not the true ones; the labels stay true.
    """

    near: Tensor
    shares: Tensor

    def __init__(self, model: Any, codebook: Tensor, soft_labels: bool, own_frames: bool = False) -> None:
        super().__init__()
        self.model, self.own_frames = model, own_frames
        near, shares = torch.arange(len(codebook))[:, None], torch.ones(len(codebook), 1)
        if soft_labels:
            distances, near = torch.cdist(codebook, codebook).topk(min(NEIGHBOURS, len(codebook)), largest=False)
            shares = (-(distances / distances[:, 1].median().clamp(min=1e-9)).square()).softmax(1)
        self.register_buffer("near", near, persistent=False)
        self.register_buffer("shares", shares, persistent=False)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        counted = labels != IGNORED
        if self.own_frames:
            inputs = with_own_frames(self.model, inputs, int(counted[0].sum()), len(self.near))
        hidden = self.model.get_decoder()(input_ids=inputs, use_cache=False).last_hidden_state[counted]
        head = self.model.get_output_embeddings()
        with torch.autocast(inputs.device.type, enabled=False):  # Neighbouring codes differ by less than bf16 resolves.
            likelihoods = head(hidden.float()).log_softmax(1)
        wanted = labels[counted]
        return -(likelihoods.gather(1, self.near[wanted]) * self.shares[wanted]).sum(1).mean()
