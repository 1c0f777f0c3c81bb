"""An ONNX graph written node by node. Weights go straight to its data file, so no model is ever held whole."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper, save_model
from torch import Tensor

OPSET, IR_VERSION = 18, 10
ALIGNMENT = 1 << 16  # So that a runtime can map each weight.
TYPES = {
    torch.float32: TensorProto.FLOAT,
    torch.float16: TensorProto.FLOAT16,
    torch.uint8: TensorProto.UINT8,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
}


class GraphFile:
    def __init__(self, path: Path) -> None:
        self._path, self._data = path, path.with_name(f"{path.name}.data")
        self._graph = helper.make_graph([], path.stem, [], [])
        self._data.write_bytes(b"")

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))
        return name

    def output(self, name: str, value: str, dtype: torch.dtype, shape: Sequence[int | str]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TYPES[dtype], shape))

    def weight(self, tensor: Tensor) -> str:
        name = f"weight_{len(self._graph.initializer)}"
        with self._data.open("ab") as file:
            file.write(bytes(-file.tell() % ALIGNMENT))
            place = {"location": self._data.name, "offset": file.tell(), "length": tensor.nbytes}
            file.write(tensor.contiguous().numpy().data)
        stored = self._graph.initializer.add(name=name, data_type=TYPES[tensor.dtype], dims=tensor.shape)
        stored.data_location = TensorProto.EXTERNAL
        for key, value in place.items():
            stored.external_data.add(key=key, value=str(value))
        return name

    def _named(self, value: Any) -> str:
        """Whole numbers become int64 constants, and other numbers float32 ones."""
        if isinstance(value, str):
            return value
        name, array = f"constant_{len(self._graph.initializer)}", np.asarray(value)
        self._graph.initializer.append(
            numpy_helper.from_array(array.astype("f4") if array.dtype == "f8" else array, name)
        )
        return name

    def nodes(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        outputs = [f"{kind}_{len(self._graph.node)}_{index}" for index in range(count)]
        self._graph.node.append(
            helper.make_node(kind, list(map(self._named, inputs)), outputs, outputs[0], **attributes)
        )
        return outputs

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(kind, 1, *inputs, **attributes)[0]

    def save(self) -> None:
        domains = {node.domain for node in self._graph.node}
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in sorted(domains)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="cov-engine")
        save_model(model, self._path)
