"""An exported detector on ONNX Runtime. It stands in for both the model and its engine."""

import torch
from torch import Tensor

from ..runtimes.folder import open_part
from ..source import Source
from ..weights import map_tensors
from .checkpoint import SETTINGS, read_settings

PART = GRAPH = "detector"
CLASSES = "classes.safetensors"
OUTPUTS = ("boxes", "logits", "count")


class ExportedCliff:
    def __init__(self, source: Source, backend: str, device: torch.device, precision: str | None) -> None:
        if backend.endswith("tensorrt"):
            raise ValueError(f"an exported detector runs on backend='onnx', not {backend!r}")
        _, export = open_part(source, PART, backend, device, precision)
        assert export is not None
        self.backend, self.settings = export.runtime, read_settings(source.require(SETTINGS))
        self.vectors, self.box_counts = map_tensors(source.require(CLASSES), ("vectors", "box_counts")).values()
        self._session = export.session(GRAPH, ())

    def __call__(self, pixels: Tensor, vectors: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = (noise.new_empty(noise.shape[1], columns) for columns in (4, len(vectors)))
        count = noise.new_empty(1, dtype=torch.int64)
        inputs = {"pixels": pixels.float(), "vectors": vectors.contiguous(), "noise": noise}
        self._session(inputs, dict(zip(OUTPUTS, (boxes, logits, count), strict=True)))
        return boxes[: int(count)], logits[: int(count)]
