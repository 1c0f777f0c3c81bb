"""The static KV cache: a pool of pages, shared by the sequences of a batch as far as their tokens agree."""

from functools import partial

import torch
from cov_kernels import PAGE, Cache
from torch import Tensor

from .model import Model, Sequences


def common_length(a: Tensor, b: Tensor) -> int:
    """How many leading tokens all the rows of `a` have in common with `b`."""
    length = min(a.shape[1], len(b))
    return int((a[:, :length] == b[:length]).all(0).cumprod(0).sum())


def plan_pages(model: Model, batch: int, length: int, shared: int) -> Tensor:
    """A page table. The first sequence has pages 0, 1, 2 and so on, and lends the others its `shared` positions.

    For a model that cannot share, all the sequences' first pages come first, then all their second ones.
    """
    pages, lent, sequences = torch.arange(-(-length // PAGE)), shared // PAGE, torch.arange(batch)[:, None]
    if not model.shares_pages:
        return (pages * batch + sequences).int()
    return torch.where(pages < lent, pages, pages + sequences * (len(pages) - lent)).int()


class KVCache:
    def __init__(self, model: Model, pages: int, row_pages: int) -> None:
        config, ops = model.config, model.ops
        self.pages, self.row_pages = pages, row_pages
        self._model = model
        keys, values = (part.unflatten(0, (config.layers, pages)) for part in model.new_pages(config.layers * pages))
        self._pool, self._layers = (keys, values), list(zip(keys, values, strict=True))
        # In float32 and in this order, because the weights were trained with these roundings.
        exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
        angles = torch.arange(row_pages * PAGE, dtype=torch.float32)[:, None] * (1 / config.rope_theta**exponents)
        self._rotation = torch.cat([angles.cos(), angles.sin()], 1).to(ops.device)
        # The first sequence's tokens and pages, for the next call to build on.
        self.held = self._held_pages = torch.empty(0, dtype=torch.int32)

    def sequences(
        self, tokens: Tensor, positions: Tensor, table: Tensor, shared: Tensor | None = None, prefill: bool = False
    ) -> Sequences:
        caches = [Cache(*layer, table, shared, prefill) for layer in self._layers]
        return Sequences(tokens, positions, caches, self._pool, self._rotation)

    def prefill(self, tokens: Tensor, table: Tensor, shared: int) -> None:
        """Store the keys and values of `tokens` [batch, length], computing none that the cache has already."""
        kept = min(common_length(tokens[:1], self.held), PAGE * common_length(table[:1], self._held_pages))
        self.held, lent = self.held[:0], shared // PAGE
        self.fill(tokens[:1], table[:1], kept)
        self.held, self._held_pages = tokens[0].clone(), table[0].clone()
        if len(tokens) > 1:
            for store in () if self._model.shares_pages else self._pool:
                store[:, table[1:, :lent]] = store[:, table[:1, :lent]]
            self.fill(tokens[1:], table[1:], lent * PAGE)

    def fill(self, tokens: Tensor, table: Tensor, start: int, logits: Tensor | None = None) -> None:
        """Run the positions from `start` on. `logits` [length, vocabulary] is for a single sequence."""
        model, device = self._model, self._model.ops.device
        rows, length = model.prefill_rows, tokens.shape[1]
        tokens, table = tokens.contiguous().to(device), table.to(device)
        for at in range(start, length, rows):
            width = min(rows, length - at)
            for part, pages in zip(tokens.split(rows // width), table.split(rows // width), strict=True):
                sequences = self.sequences(
                    part, part.new_full((len(part),), at), pages, prefill=logits is None or length > PAGE
                )
                out = None if logits is None else logits[at : at + width]
                model.run(
                    partial(model.forward, sequences=sequences, x=model.activations(len(part) * width), logits=out)
                )
