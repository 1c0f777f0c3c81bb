"""The static KV cache: a pool of pages, shared by the sequences of a batch as far as their tokens agree."""

from functools import partial

import torch
from cov_kernels import PAGE, Cache
from torch import Tensor

from .model import Llama, Sequences

# Rows in a prefill pass: the CPU's fit its L2 cache, and the GPU's fill cuBLAS.
PREFILL_ROWS = {"cpu": 288, "cuda": 4096}


def common_length(a: Tensor, b: Tensor) -> int:
    """How many leading tokens all the rows of `a` have in common with `b`."""
    length = min(a.shape[1], len(b))
    return int((a[:, :length] == b[:length]).all(0).cumprod(0).sum())


def plan_pages(batch: int, length: int, shared: int) -> Tensor:
    """A page table. The first sequence has pages 0, 1, 2 and so on, and lends the others its `shared` positions."""
    pages, lent = torch.arange(-(-length // PAGE)), shared // PAGE
    own = pages + torch.arange(batch)[:, None] * (len(pages) - lent)
    return torch.where(pages < lent, pages, own).int()


class KVCache:
    def __init__(self, model: Llama, pages: int, row_pages: int) -> None:
        config, ops = model.config, model.ops
        self.pages, self.row_pages = pages, row_pages
        self._model = model
        dtype = model.cache_dtype
        self._layers = [ops.new_pages(pages, config.key_heads, config.head_size, dtype) for _ in model.layers]
        # In float32 and in this order, because the weights were trained with these roundings.
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
        angles = torch.arange(row_pages * PAGE, dtype=torch.float32)[:, None] * (1 / config.rope_theta**exponents)
        self._rotation = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)
        # The tokens whose keys and values the first pages hold, for the next call to build on.
        self.held = torch.empty(0, dtype=torch.int32)

    def sequences(self, tokens: Tensor, positions: Tensor, table: Tensor, shared: Tensor | None = None) -> Sequences:
        return Sequences(tokens, positions, [Cache(*layer, table, shared) for layer in self._layers], self._rotation)

    def prefill(self, tokens: Tensor, table: Tensor, shared: int) -> None:
        """Store the keys and values of `tokens` [batch, length], computing none that the cache has already."""
        kept = common_length(tokens[:1], self.held)
        self.held = self.held[:kept]
        self.fill(tokens[:1], table[:1], kept)
        self.held = tokens[0].clone()
        if len(tokens) > 1:
            self.fill(tokens[1:], table[1:], shared // PAGE * PAGE)

    def fill(self, tokens: Tensor, table: Tensor, start: int, logits: Tensor | None = None) -> None:
        """Run the positions from `start` on. `logits` [length, vocabulary] is for a single sequence."""
        model, device = self._model, self._model.ops.device
        rows, length = PREFILL_ROWS[device.type], tokens.shape[1]
        tokens, table = tokens.contiguous().to(device), table.to(device)
        for at in range(start, length, rows):
            width = min(rows, length - at)
            for part, pages in zip(tokens.split(rows // width), table.split(rows // width), strict=True):
                sequences = self.sequences(part, part.new_full((len(part),), at), pages)
                out = None if logits is None else logits[at : at + width]
                model.ops.run(
                    partial(model.forward, sequences=sequences, x=model.activations(len(part) * width), logits=out)
                )
