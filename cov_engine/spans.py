"""Named stages, for PyTorch's profiler and for Nsight."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def span(name: str, device: torch.device) -> Iterator[None]:
    marked = torch.cuda.nvtx.range(name) if device.type == "cuda" else contextlib.nullcontext()
    with torch.profiler.record_function(name), marked:
        yield
