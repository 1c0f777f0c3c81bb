"""A graph that a runtime runs on torch's own buffers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Profile:
    """The range of input shapes that TensorRT builds for, and the shapes that it makes fastest."""

    least: Shapes
    usual: Shapes
    most: Shapes

    def holds(self, shapes: Shapes) -> bool:
        return all(size <= most for name in self.most for size, most in zip(shapes[name], self.most[name], strict=True))


class Session(ABC):
    """One call at a time. On a GPU it has a stream of its own, since the default stream makes runtimes wait."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        for name, tensor in {**inputs, **outputs}.items():
            if not tensor.is_contiguous() or tensor.device != self.device:
                raise ValueError(f"{name} must be contiguous and on {self.device}")
        if self.stream is None:
            self.run(inputs, outputs)
            return
        callers = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(callers)
        with torch.cuda.stream(self.stream):
            self.run(inputs, outputs)
        callers.wait_stream(self.stream)

    @abstractmethod
    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None: ...
