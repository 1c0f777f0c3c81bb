"""An exported LLaMA, behind the face that the generation loop knows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from cov_kernels import PAGE, Operators
from cov_kernels.layouts import row_positions
from cov_kernels.operators import Replay
from torch import Tensor

from ..lvm.config import Config
from ..lvm.model import Model, Sequences
from ..lvm.window import MOST_ROWS
from .folder import Export
from .session import Profile

ENGINE_BATCH = 8  # TensorRT sets memory aside for the largest shapes of a profile.


@dataclass(frozen=True)
class _Buffers:
    tokens: Tensor
    logits: Tensor
    keys: Tensor  # New ones: [rows, layers x key heads, head size].
    values: Tensor


class ExportedLlama(Model):
    """The graph reads the cache's first pages where they lie, and returns only the new keys and values."""

    shares_pages = False
    prefill_rows = 256

    def __init__(self, export: Export, ops: Operators) -> None:
        self.config, self.ops, self.backend = Config(**export["config"]), ops, export.runtime
        self.dtype = self.cache_dtype = torch.float16 if export["precision"] == "fp16" else torch.float32
        self._streamed = export["streamed_bytes"]
        if export.runtime != "onnx":
            self.most_batch = ENGINE_BATCH
        pages = -(-self.config.max_positions // PAGE)
        profiles = [
            Profile(
                self._shapes(1, 1, 1), self._shapes(1, usual, pages // 2 + 1), self._shapes(ENGINE_BATCH, most, pages)
            )
            for usual, most in ((8, MOST_ROWS), (self.prefill_rows, self.prefill_rows))
        ]
        self._session = export.session("lvm", profiles)

    def _shapes(self, batch: int, width: int, pages: int) -> dict[str, tuple[int, ...]]:
        config = self.config
        shapes: dict[str, tuple[int, ...]] = {"tokens": (batch, width), "positions": (batch,)}
        for layer in range(config.layers):
            shapes[f"keys_{layer}"] = (pages, batch, config.key_heads, config.head_size, PAGE)
            shapes[f"values_{layer}"] = (pages, batch, config.key_heads, PAGE, config.head_size)
        return shapes

    def streamed_bytes(self) -> int:
        return self._streamed

    def new_pages(self, pages: int) -> tuple[Tensor, Tensor]:
        heads, size = self.config.key_heads, self.config.head_size
        keys, values = Operators.new_pages(self.ops, pages, heads, size, self.cache_dtype)
        return keys.view(pages, heads, size, PAGE).mT, values

    def activations(self, rows: int) -> _Buffers:
        config, device = self.config, self.ops.device
        shape = (rows, config.layers * config.key_heads, config.head_size)
        return _Buffers(
            torch.empty(rows, dtype=torch.int32, device=device),
            torch.empty(rows, config.vocabulary, dtype=torch.float32, device=device),
            *(torch.empty(shape, dtype=self.cache_dtype, device=device) for _ in range(2)),
        )

    def capture(self, steps: Callable[[Operators], None]) -> Replay:
        return Operators.capture(self.ops, steps)  # A runtime's call cannot be recorded with the operators'.

    def run(self, steps: Callable[[Operators], None]) -> None:
        steps(self.ops)

    def forward(self, ops: Operators, sequences: Sequences, x: Any, logits: Tensor | None) -> None:
        places, table = row_positions(sequences.positions, len(x.tokens)), sequences.caches[0].table
        tokens = torch.clamp(sequences.tokens.gather(1, places), min=0, out=x.tokens.view(places.shape))
        inputs = {"tokens": tokens, "positions": sequences.positions}

        # Only a prefill of part of a batch finds its pages out of order, and has to copy them.
        used = table[:, : max(1, -(-int(sequences.positions.max()) // PAGE))].T.flatten().tolist()
        chosen = slice(len(used)) if used == list(range(len(used))) else used
        keys, values = sequences.pool
        for name, store in (("keys", keys.mT), ("values", values)):
            for layer, pages in enumerate(store[:, chosen].unflatten(1, (-1, len(table)))):
                inputs[f"{name}_{layer}"] = pages
        outputs = {"logits": x.logits if logits is None else logits, "new_keys": x.keys, "new_values": x.values}
        self._session(inputs, {name: out.unflatten(0, places.shape) for name, out in outputs.items()})

        pages, slots = table.gather(1, places // PAGE).flatten(), places.flatten() % PAGE
        for store, new in ((keys, x.keys), (values, x.values)):
            store[:, pages, :, slots] = new.unflatten(1, (len(store), -1))
