"""Networks replayed as CUDA graphs: at a small batch, launching their kernels takes longer than running them."""

import threading
from collections import OrderedDict
from collections.abc import Callable

import torch
from cov_kernels.graph import Graph
from torch import Tensor

KEPT_SHAPES = 4  # Each graph holds on to the memory of its activations.


def replayed(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """`function`, from tensors to a tensor. It must not wait for the device, nor branch on values."""
    return _Replayed(function) if device.type == "cuda" else function


class _Recording:
    def __init__(self, function: Callable[..., Tensor], examples: tuple[Tensor, ...]) -> None:
        inputs = self.inputs = [example.clone() for example in examples]
        outputs = self.outputs = list[Tensor]()  # The direct run's, then the one that the graph writes.
        self.graph = Graph(lambda: outputs.append(function(*inputs)))
        self.finished = torch.cuda.Event()

    def __call__(self, given: tuple[Tensor, ...]) -> Tensor:
        self.finished.wait()  # The last caller may have been on another stream.
        for place, value in zip(self.inputs, given, strict=True):
            place.copy_(value)
        self.graph(1)
        output = self.outputs.pop(0) if len(self.outputs) > 1 else self.outputs[0].clone()
        self.finished.record()
        return output


class _Replayed:
    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._kept: OrderedDict[tuple, _Recording] = OrderedDict()
        self._lock = threading.Lock()

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        key = tuple((each.shape, each.dtype) for each in inputs)
        with self._lock:
            # Put back only after it has run, so that a capture which fails leaves nothing behind.
            recording = self._kept.pop(key, None) or _Recording(self._function, inputs)
            if len(self._kept) == KEPT_SHAPES:
                self._kept.popitem(last=False)
            output = recording(inputs)
            self._kept[key] = recording
        return output
