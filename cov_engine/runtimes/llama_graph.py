"""The LLaMA as an ONNX graph: a backend that writes down each step of a pass in place of computing it.

One graph serves prefill and decoding, so the weights are stored once. Its cache inputs are page by page, [pages,
batch, ...]: the pages in use are then one run of a fixed cache, and a pass costs what they cost, with no copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cov_kernels import PAGE, Cache, Operators, Stream, Weight
from cov_kernels.formats import BITS, GROUP, quantise
from torch import Tensor

from ..devices import Precision
from ..lvm.cache import KVCache
from ..lvm.checkpoint import Weights
from ..lvm.config import Config
from ..lvm.lora import Adapter
from ..lvm.model import Llama
from .graph_file import TYPES, GraphFile


@dataclass(frozen=True)
class _Stored(Weight):
    """Its tensors have no memory, and `names` has those of the weights in the file: the bias first, or None."""

    names: tuple[Any, ...] = ()
    inputs: int = 0


class _Writer(Operators):
    """The buffers of the pass only name values: `_in[buffer]` is the node that last wrote it."""

    def __init__(self, graph: GraphFile, config: Config, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"))
        self.g, self._config, self._dtype = graph, config, dtype
        self._in: dict[Tensor, str] = {}
        self.new: dict[str, list[str]] = {"keys": [], "values": []}

    def pack(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None = None,
        gated: bool = False,
        format: str | None = None,
        gains: Tensor | None = None,
    ) -> Weight:
        matrix = torch.cat(list(matrices))
        if format:
            codes, scales = quantise(matrix, format)
            codes = (codes.short() + 2 ** (BITS[format] - 1)).byte()  # MatMulNBits takes the middle code for 0.
            parts = [codes[..., 0::2] | codes[..., 1::2] << 4 if format == "int4" else codes, scales.float()]
        else:
            parts = [matrix.to(self._dtype).T]
        names = (None if bias is None else self.g.weight(bias.to(self._dtype)), *map(self.g.weight, parts))
        data, outputs = parts[0].to("meta"), len(matrix) // (1 + gated)
        return _Stored(data, None, outputs, gated, format, names=names, inputs=matrix.shape[1])

    def _cast(self, value: str, dtype: torch.dtype) -> str:
        return value if self._dtype == torch.float32 else self.g("Cast", value, to=TYPES[dtype])

    def _linear(self, x: str, weight: Any) -> str:
        g, (bias, *names) = self.g, weight.names
        if weight.format:
            sizes = {"K": weight.inputs, "N": len(weight.data), "bits": BITS[weight.format], "block_size": GROUP}
            y = g("MatMulNBits", x, *names, domain="com.microsoft", accuracy_level=4, **sizes)  # Integer products.
        else:
            y = g("MatMul", x, *names)
        y = g("Add", y, bias) if bias else y
        if weight.gated:
            gate, up = g.nodes("Split", 2, y, [weight.outputs] * 2, axis=-1)
            y = g("Mul", g("Mul", gate, g("Sigmoid", gate)), up)
        return y

    def _normalise(self, residual: str, norm: Tensor, stream: Stream) -> None:
        g = self.g
        size = g("Sqrt", g("Add", g("ReduceMean", g("Pow", residual, 2.0), [-1]), stream.eps))
        self._in[stream.residual] = residual
        self._in[stream.normed] = self._cast(g("Mul", g("Div", residual, size), g.weight(norm)), self._dtype)

    def begin(self, rotation: Tensor) -> None:
        """The inputs, and what every layer needs of the positions."""
        g, config = self.g, self._config
        g.input("tokens", torch.int32, ["batch", "width"])
        g.input("positions", torch.int32, ["batch"])
        for layer in range(config.layers):
            g.input(f"keys_{layer}", self._dtype, ["pages", "batch", config.key_heads, config.head_size, PAGE])
            g.input(f"values_{layer}", self._dtype, ["pages", "batch", config.key_heads, PAGE, config.head_size])

        width, pages = g("Gather", g("Shape", "tokens"), 1), g("Gather", g("Shape", "keys_0"), 0)
        self._past = g("Unsqueeze", g("Mul", pages, PAGE), [0])
        steps, slots = g("Range", 0, width, 1), g("Range", 0, g("Mul", pages, PAGE), 1)
        first = g("Unsqueeze", g("Cast", "positions", to=TYPES[torch.int64]), [1])
        places = g("Add", first, steps)
        # Slots from a sequence's position on hold nothing yet. They count as later than every row.
        keys_at = g("Concat", g("Where", g("Less", slots, first), slots, 2**30), places, axis=1)
        hidden = g("Greater", g("Unsqueeze", keys_at, [1, 2]), g("Unsqueeze", places, [1, 3]))
        self._mask = g("Tile", g("Where", hidden, -1e30, 0.0), [1, 1, config.heads // config.key_heads, 1])

        cos, sin = rotation.to(self._dtype)[:, None].chunk(2, dim=2)
        tables = torch.cat([cos, cos], 2), torch.cat([-sin, sin], 2)
        self._cos, self._sin = (g("Gather", g.weight(table), places) for table in tables)

    def start_stream(self, tokens: Tensor, positions: Tensor, table: Any, norm: Tensor, stream: Stream) -> None:
        rows = self.g("Transpose", self.g("Gather", table.names[1], "tokens", axis=1), perm=[1, 2, 0])
        self._normalise(self._cast(rows, torch.float32), norm, stream)

    def project(self, stream: Stream, weight: Weight, out: Tensor) -> None:
        self._in[out] = self._linear(self._in[stream.normed], weight)

    def project_back(self, x: Tensor, weight: Weight, norm: Tensor, stream: Stream) -> None:
        update = self._cast(self._linear(self._in[x], weight), torch.float32)
        self._normalise(self.g("Add", self._in[stream.residual], update), norm, stream)

    def project_heads(
        self, stream: Stream, weight: Weight, positions: Tensor, rotation: Tensor, cache: Cache, out: Tensor
    ) -> None:
        g, config = self.g, self._config
        heads = g("Reshape", self._linear(self._in[stream.normed], weight), [0, 0, -1, config.head_size])
        turning, values = g.nodes("Split", 2, heads, [config.heads + config.key_heads, config.key_heads], axis=2)
        swapped = g("Concat", *g.nodes("Split", 2, turning, [config.head_size // 2] * 2, axis=3)[::-1], axis=3)
        turned = g("Add", g("Mul", turning, self._cos), g("Mul", swapped, self._sin))
        self._in[out], keys = g.nodes("Split", 2, turned, [config.heads, config.key_heads], axis=2)
        self.new["keys"].append(keys)
        self.new["values"].append(values)

    def attention(self, qkv: Tensor, positions: Tensor, cache: Cache, out: Tensor) -> None:  # type: ignore[override]
        g, config, layer = self.g, self._config, len(self.new["keys"]) - 1
        size, (keys, values) = config.head_size, (new[layer] for new in self.new.values())
        # The heads that share a key head become further rows of it: [batch, key heads, sharing x width, size].
        # Scaled first: next to the product, ONNX Runtime folds the factor in and then takes a slower kernel.
        q = g("Mul", self._in[qkv], torch.full([config.heads, 1], size**-0.5, dtype=self._dtype).numpy())
        q = g("Reshape", g("Transpose", q, perm=[0, 2, 1, 3]), [0, config.key_heads, -1, size])
        earlier = g("Reshape", g("Transpose", g("MatMul", q, f"keys_{layer}"), perm=[1, 2, 3, 0, 4]), [0, 0, 0, -1])
        scores = g("Concat", earlier, g("MatMul", q, g("Transpose", keys, perm=[0, 2, 3, 1])), axis=3)
        shares = self._cast(g("Softmax", g("Add", self._cast(scores, torch.float32), self._mask), axis=-1), self._dtype)

        by_page = g("Reshape", g("Slice", shares, [0], self._past, [3]), [0, 0, 0, -1, PAGE])
        parts = g("MatMul", g("Transpose", by_page, perm=[3, 0, 1, 2, 4]), f"values_{layer}")
        latest = g("MatMul", g("Slice", shares, self._past, [2**30], [3]), g("Transpose", values, perm=[0, 2, 1, 3]))
        mixed = g("Reshape", g("Add", g("ReduceSum", parts, [0], keepdims=0), latest), [0, config.heads, -1, size])
        self._in[out] = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def end(self, logits: Tensor) -> None:
        g, config = self.g, self._config
        g.output(
            "logits", self._cast(self._in[logits], torch.float32), torch.float32, ["batch", "width", config.vocabulary]
        )
        for name, layers in self.new.items():
            shape: list[int | str] = ["batch", "width", config.layers * config.key_heads, config.head_size]
            g.output(f"new_{name}", g("Concat", *layers, axis=2), self._dtype, shape)


def write_llama(weights: Weights, adapter: Adapter | None, precision: str, path: Path) -> int:
    """Returns the bytes of the weights that a pass reads. The quantised formats compute in float32."""
    graph, config = GraphFile(path), weights.config
    writer = _Writer(graph, config, torch.float16 if precision == "fp16" else torch.float32)
    model = Llama(weights, adapter, writer, Precision(precision))
    nothing, logits = torch.empty(0), torch.empty(0)
    sequences = KVCache(model, 0, config.max_positions // PAGE + 2).sequences(nothing, nothing, nothing)
    writer.begin(sequences.rotation)
    model.forward(writer, sequences, model.activations(0), logits)
    writer.end(logits)
    graph.save()
    return model.streamed_bytes()
