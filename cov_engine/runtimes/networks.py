"""An exported picture network as a function of tensors."""

import threading

import torch
from torch import Tensor

from .folder import Export
from .session import Profile

MOST_BATCH = 16


class ExportedNetwork:
    """Its first input and its output have any batch size. The buffers of the last call are kept for the next."""

    def __init__(self, export: Export, name: str) -> None:
        self._spec, self._device = export["graphs"][name], export.device
        first, *_ = self._names = list(self._spec["inputs"])
        self._shape = self._spec["inputs"][first]
        self._session = export.session(name, [Profile(*({first: (size, *self._shape)} for size in (1, 2, MOST_BATCH)))])
        self._buffers: list[Tensor] = []
        self._lock = threading.Lock()

    @torch.inference_mode()
    def __call__(self, batch: Tensor, *others: Tensor) -> Tensor:
        if list(batch.shape[1:]) != self._shape:
            raise ValueError(f"an export takes only its model's own size, {self._shape}, not {list(batch.shape[1:])}")
        with self._lock:
            return torch.cat([self._run(part, *others).clone() for part in batch.split(MOST_BATCH)])

    def _run(self, *given: Tensor) -> Tensor:
        if not self._buffers or len(self._buffers[0]) != len(given[0]):
            out = torch.empty(len(given[0]), *self._spec["output"], dtype=torch.float32, device=self._device)
            self._buffers = [*(torch.empty_like(each, memory_format=torch.contiguous_format) for each in given), out]
        *inputs, out = self._buffers
        for place, value in zip(inputs, given, strict=True):
            place.copy_(value)
        self._session(dict(zip(self._names, inputs, strict=True)), {"output": out})
        return out
