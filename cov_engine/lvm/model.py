"""The LLaMA, written once over the operators of any backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from cov_kernels import Cache, Operators, Stream, Weight
from torch import Tensor

from ..devices import Precision
from .checkpoint import Weights
from .config import EMBEDDING, HEAD
from .lora import Adapter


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
    rotation: Tensor


@dataclass(frozen=True)
class Activations:
    """The buffers of a pass. Every layer uses the same ones."""

    stream: Stream
    qkv: Tensor
    mixed: Tensor
    hidden: Tensor


class Llama:
    def __init__(self, weights: Weights, adapter: Adapter | None, ops: Operators, precision: Precision) -> None:
        self.config, self.ops = weights.config, ops
        self.dtype, self.format = precision.dtype(weights.dtype), precision.format
        if self.format and self.format not in ops.formats:
            raise ValueError(f"precision={self.format!r} does not run on the {ops.name} backend")
        self.cache_dtype = ops.small_cache_dtype() if precision.cache else ops.cache_dtype(self.dtype)
        self._weights = weights
        self._names = set(self.config.shapes())
        self.merge(adapter)

    def merge(self, adapter: Adapter | None) -> None:
        """Lay the weights out afresh from the untouched base, so that no adapter ever leaves a trace."""

        def read(*names: str, dtype: torch.dtype = self.dtype) -> list[Tensor]:
            tensors = zip(names, self._weights.read(names), strict=True)
            return [
                (adapter.merge(name, tensor, self.ops.device) if adapter else tensor).to(self.ops.device).to(dtype)
                for name, tensor in tensors
            ]

        def norm(module: str) -> Tensor:
            return read(f"{module}.weight", dtype=torch.float32)[0].clone()

        def matrices(*modules: str) -> tuple[list[Tensor], Tensor | None]:
            biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self._names]
            bias = torch.cat(read(*biases, dtype=torch.float32)) if biases else None
            return read(*(f"{module}.weight" for module in modules)), bias

        def pack(*modules: str, gated: bool = False) -> Weight:
            # The two tables are never quantised: they are small, and the head's errors go straight into the logits.
            return self.ops.pack(*matrices(*modules), gated, None if modules[0] in (EMBEDDING, HEAD) else self.format)

        self.layers: list[Layer] = []  # Frees the old layers first.
        self.embedding = pack(EMBEDDING)
        untied = adapter and (adapter.changes(f"{EMBEDDING}.weight") or adapter.changes(f"{HEAD}.weight"))
        self.head = self.embedding if self.config.tied and not untied else pack(HEAD)
        self.norm = norm("model.norm")
        for layer in (f"model.layers.{index}" for index in range(self.config.layers)):
            heads = (f"{layer}.self_attn.{part}_proj" for part in "qkv")
            self.layers.append(
                Layer(
                    attention_norm=norm(f"{layer}.input_layernorm"),
                    qkv=self.ops.pack_heads(*matrices(*heads), self.config.head_size, self.format),
                    attention_out=pack(f"{layer}.self_attn.o_proj"),
                    mlp_norm=norm(f"{layer}.post_attention_layernorm"),
                    gate_up=pack(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj", gated=True),
                    down=pack(f"{layer}.mlp.down_proj"),
                )
            )

    def streamed_bytes(self) -> int:
        """Of the weights that every pass reads."""
        matrices = [each for layer in self.layers for each in vars(layer).values() if isinstance(each, Weight)]
        return sum(weight.nbytes for weight in (*matrices, self.head))

    def position_bytes(self) -> int:
        """Of one position's keys and values."""
        return 2 * self.config.layers * self.config.key_heads * self.config.head_size * self.cache_dtype.itemsize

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
        """One pass. Without `logits` it only fills the cache, and stops at the last layer's keys and values."""
        positions, stream = sequences.positions, x.stream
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
