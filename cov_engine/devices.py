"""Devices and precisions, by the names that users give them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from cov_kernels.formats import BITS

from .checks import check_choice

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = (*DTYPES, *BITS)

Device = str | torch.device | None


def pick_device(device: Device) -> torch.device:
    """The named device, or with None the GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device={device!r} is not cpu, cuda or cuda:N")
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device={device!r} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def pick_dtype(precision: str | None) -> torch.dtype | None:
    return None if precision is None else DTYPES[check_choice("precision", precision, DTYPES)]


@dataclass(frozen=True)
class Precision:
    """A decoder's number formats. None keeps the checkpoint's."""

    weights: str | None = None
    cache: str | None = None

    def __post_init__(self) -> None:
        if self.weights is not None:
            check_choice("precision", self.weights, PRECISIONS)
        if self.cache is not None:
            check_choice("cache_precision", self.cache, ("fp8",))

    @property
    def format(self) -> str | None:
        return self.weights if self.weights in BITS else None

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        """The type of all that is not quantised."""
        if self.format and stored == torch.float32:
            return torch.bfloat16
        return DTYPES.get(self.weights or "", stored)


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Inference with `device` current, which is where Triton launches, and without the caller's autocast."""
    current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    with torch.inference_mode(), torch.autocast(device.type, enabled=False), current:
        yield
