"""The LLaMA, written once over the operators of any backend."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from cov_kernels import Cache, Operators, Stream, Weight
from cov_kernels.operators import Replay
from torch import Tensor

from ..devices import Precision
from .balance import balance
from .checkpoint import Weights
from .config import EMBEDDING, HEAD, Config
from .lora import Adapter

# Rows in a prefill pass: the CPU's fit its L2 cache, and the GPU's fill its tensor cores.
PREFILL_ROWS = {"cpu": 288, "cuda": 4096}


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    attention_out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Sequences:
    """What a pass runs on: for each sequence, the rows of `tokens` that start at its position."""

    tokens: Tensor
    positions: Tensor
    caches: Sequence[Cache]
    pool: tuple[Tensor, Tensor]  # The keys and values of all the caches, layer after layer.
    rotation: Tensor


@dataclass(frozen=True)
class Activations:
    """The buffers of a pass. Every layer uses the same ones."""

    stream: Stream
    qkv: Tensor
    mixed: Tensor
    hidden: Tensor


class Model(ABC):
    """What the generation loop needs of a LLaMA, whether the operators compute it or a runtime does."""

    config: Config
    ops: Operators
    backend: str
    dtype: torch.dtype
    cache_dtype: torch.dtype
    prefill_rows: int
    shares_pages = True  # Whether several sequences can read one copy of a page.
    most_batch = sys.maxsize

    @abstractmethod
    def activations(self, rows: int) -> Any: ...

    @abstractmethod
    def forward(self, ops: Operators, sequences: Sequences, x: Any, logits: Tensor | None) -> None:
        """One pass. Without `logits` it only has to fill the cache."""

    @abstractmethod
    def streamed_bytes(self) -> int:
        """Of the weights that every pass reads."""

    def position_bytes(self) -> int:
        """Of one position's keys and values."""
        return 2 * self.config.layers * self.config.key_heads * self.config.head_size * self.cache_dtype.itemsize

    def new_pages(self, pages: int) -> tuple[Tensor, Tensor]:
        return self.ops.new_pages(pages, self.config.key_heads, self.config.head_size, self.cache_dtype)

    def run(self, steps: Callable[[Operators], None]) -> None:
        self.ops.run(steps)

    def capture(self, steps: Callable[[Operators], None]) -> Replay:
        return self.ops.capture(steps)


class Llama(Model):
    def __init__(self, weights: Weights, adapter: Adapter | None, ops: Operators, precision: Precision) -> None:
        self.config, self.ops, self.backend = weights.config, ops, ops.name
        self.prefill_rows = PREFILL_ROWS[ops.device.type]
        self.dtype, self.format = precision.dtype(weights.dtype), precision.format
        if self.format and self.format not in ops.formats:
            raise ValueError(f"precision={self.format!r} does not run on the {ops.name} backend")
        self.cache_dtype = ops.small_cache_dtype() if precision.cache else ops.cache_dtype(self.dtype)
        stored = set(self.config.shapes())

        def read(*names: str, dtype: torch.dtype = self.dtype) -> list[Tensor]:
            tensors = zip(names, weights.read(names), strict=True)
            return [
                (adapter.merge(name, tensor, self.ops.device) if adapter else tensor).to(self.ops.device).to(dtype)
                for name, tensor in tensors
            ]

        def norm(module: str) -> Tensor:
            return read(f"{module}.weight", dtype=torch.float32)[0].clone()

        def matrices(*modules: str) -> tuple[list[Tensor], Tensor | None]:
            biases = [f"{module}.bias" for module in modules if f"{module}.bias" in stored]
            bias = torch.cat(read(*biases, dtype=torch.float32)) if biases else None
            return read(*(f"{module}.weight" for module in modules)), bias

        def pack(module: str, format: str | None) -> Weight:
            return self.ops.pack(*matrices(module), format=format)

        def pack_mlp(mlp: str, gains: Tensor) -> tuple[Weight, Weight]:
            (gate, up), bias = matrices(f"{mlp}.gate_proj", f"{mlp}.up_proj")
            (down,), down_bias = matrices(f"{mlp}.down_proj")
            if self.format == "int8":  # fp8 has the range already, and int4 has no codes to spare.
                up, bias, down = balance(gate, up, bias, down)
            return ops.pack([gate, up], bias, True, self.format, gains), ops.pack([down], down_bias, format=self.format)

        self.layers: list[Layer] = []
        self.embedding = pack(EMBEDDING, None)
        untied = adapter and (adapter.changes(f"{EMBEDDING}.weight") or adapter.changes(f"{HEAD}.weight"))
        # The head's errors go straight into the logits, so it is always finer than the layers.
        format = "int8" if self.format == "int4" and ops.quantises_head else None
        self.head = self.embedding if self.config.tied and not untied and not format else pack(HEAD, format)
        self.norm = norm("model.norm")
        for layer in (f"model.layers.{index}" for index in range(self.config.layers)):
            heads = (f"{layer}.self_attn.{part}_proj" for part in "qkv")
            first, second = norm(f"{layer}.input_layernorm"), norm(f"{layer}.post_attention_layernorm")
            qkv = self.ops.pack_heads(*matrices(*heads), self.config.head_size, self.format, first)
            out = pack(f"{layer}.self_attn.o_proj", self.format)
            self.layers.append(Layer(first, qkv, out, second, *pack_mlp(f"{layer}.mlp", second)))

    def streamed_bytes(self) -> int:
        matrices = [each for layer in self.layers for each in vars(layer).values() if isinstance(each, Weight)]
        return sum(weight.nbytes for weight in (*matrices, self.head))

    def activations(self, rows: int) -> Activations:
        config, dtype = self.config, self.ops.activation_dtype(self.dtype)

        def buffer(width: int) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=self.ops.device)

        return Activations(
            stream=self.ops.new_stream(rows, config.hidden, dtype, config.eps),
            qkv=buffer((config.heads + 2 * config.key_heads) * config.head_size),
            mixed=buffer(config.heads * config.head_size),
            hidden=buffer(config.mlp),
        )

    def forward(self, ops: Operators, sequences: Sequences, x: Activations, logits: Tensor | None) -> None:
        positions, stream = sequences.positions, replace(x.stream, prefill=sequences.caches[0].prefill)
        first_norm, *next_norms = [*(layer.attention_norm for layer in self.layers), self.norm]
        ops.start_stream(sequences.tokens, positions, self.embedding, first_norm, stream)
        for layer, cache, next_norm in zip(self.layers, sequences.caches, next_norms, strict=True):
            ops.project_heads(stream, layer.qkv, positions, sequences.rotation, cache, x.qkv)
            if logits is None and layer is self.layers[-1]:
                return
            ops.attention(x.qkv, positions, cache, x.mixed)
            ops.project_back(x.mixed, layer.attention_out, layer.mlp_norm, stream)
            ops.project(stream, layer.gate_up, x.hidden)
            ops.project_back(x.hidden, layer.down, next_norm, stream)
        assert logits is not None
        ops.project(stream, self.head, logits)
