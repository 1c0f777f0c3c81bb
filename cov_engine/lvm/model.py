"""The LLaMA, written once over the operators of any backend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from cov_kernels import Cache, Operators, Weight
from torch import Tensor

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

    residual: Tensor
    normed: Tensor
    qkv: Tensor
    mixed: Tensor
    hidden: Tensor
    update: Tensor


class Llama:
    def __init__(self, weights: Weights, adapter: Adapter | None, ops: Operators, dtype: torch.dtype) -> None:
        self.config, self.ops, self.dtype = weights.config, ops, dtype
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

        def pack(*modules: str, gated: bool = False) -> Weight:
            biases = [f"{module}.bias" for module in modules if f"{module}.bias" in self._names]
            bias = torch.cat(read(*biases, dtype=torch.float32)) if biases else None
            return self.ops.pack(read(*(f"{module}.weight" for module in modules)), bias, gated)

        self.layers: list[Layer] = []  # Frees the old layers first.
        self.embedding = pack(EMBEDDING)
        untied = adapter and (adapter.changes(f"{EMBEDDING}.weight") or adapter.changes(f"{HEAD}.weight"))
        self.head = self.embedding if self.config.tied and not untied else pack(HEAD)
        self.norm = norm("model.norm")
        for layer in (f"model.layers.{index}" for index in range(self.config.layers)):
            self.layers.append(
                Layer(
                    attention_norm=norm(f"{layer}.input_layernorm"),
                    qkv=pack(*(f"{layer}.self_attn.{part}_proj" for part in "qkv")),
                    attention_out=pack(f"{layer}.self_attn.o_proj"),
                    mlp_norm=norm(f"{layer}.post_attention_layernorm"),
                    gate_up=pack(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj", gated=True),
                    down=pack(f"{layer}.mlp.down_proj"),
                )
            )

    def activations(self, rows: int) -> Activations:
        config, dtype = self.config, self.ops.activation_dtype(self.dtype)

        def buffer(width: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=self.ops.device)

        return Activations(
            residual=buffer(config.hidden, torch.float32),
            normed=buffer(config.hidden),
            qkv=buffer((config.heads + 2 * config.key_heads) * config.head_size),
            mixed=buffer(config.heads * config.head_size),
            hidden=buffer(config.mlp),
            update=buffer(config.hidden),
        )

    def forward(self, ops: Operators, sequences: Sequences, x: Activations, logits: Tensor | None) -> None:
        """One pass. Without `logits` it only fills the cache, and stops at the last layer's keys and values."""
        eps, positions = self.config.eps, sequences.positions
        ops.embed(sequences.tokens, positions, self.embedding, x.residual)
        for layer, cache in zip(self.layers, sequences.caches, strict=True):
            ops.rms_norm(None if layer is self.layers[0] else x.update, x.residual, layer.attention_norm, eps, x.normed)
            ops.linear(x.normed, layer.qkv, x.qkv)
            ops.rope_cache(x.qkv, positions, sequences.rotation, cache)
            if logits is None and layer is self.layers[-1]:
                return
            ops.attention(x.qkv, positions, cache, x.mixed)
            ops.linear(x.mixed, layer.attention_out, x.update)
            ops.rms_norm(x.update, x.residual, layer.mlp_norm, eps, x.normed)
            ops.linear(x.normed, layer.gate_up, x.hidden)
            ops.linear(x.hidden, layer.down, x.update)
        assert logits is not None
        ops.rms_norm(x.update, x.residual, self.norm, eps, x.normed)
        ops.linear(x.normed, self.head, logits)
