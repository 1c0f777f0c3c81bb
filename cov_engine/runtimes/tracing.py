"""Writing a PyTorch function as an ONNX graph."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor

from .graph_file import OPSET


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(*inputs)


def write_graph(
    function: Callable[..., Any], inputs: Mapping[str, Tensor], outputs: Sequence[str], free: tuple, path: Path
) -> Any:
    """`free` has, for each input, None or its free dimensions. Returns the graph."""
    registry = logging.getLogger("torch.onnx")
    level = registry.level
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # Both warn of their own internals.
        registry.setLevel(logging.ERROR)
        try:
            program = torch.onnx.export(
                _Function(function).eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=list(outputs),
                opset_version=OPSET,
                dynamic_shapes=(free,),
                verbose=False,
            )
        finally:
            registry.setLevel(level)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Its stack traces name the folders of this machine.
    program.save(path, external_data=True)
    return program.model.graph


def write_network(function: Callable[..., Tensor], inputs: Mapping[str, Tensor], path: Path) -> dict[str, Any]:
    """The first input's batch size, which must not be 1 here, becomes free. Returns the shapes without it."""
    free = ({0: torch.export.Dim("batch", min=1, max=1024)}, *[None] * (len(inputs) - 1))
    graph = write_graph(lambda *tensors: function(*tensors).float(), inputs, ["output"], free, path)
    shapes = {name: list(tensor.shape[1:]) for name, tensor in inputs.items()}
    return {"inputs": shapes, "output": list(graph.outputs[0].shape or ())[1:]}
