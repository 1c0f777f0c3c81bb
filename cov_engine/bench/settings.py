"""What a benchmark run covers."""

from dataclasses import dataclass

import torch
from cov_kernels import BACKENDS


@dataclass(frozen=True)
class Settings:
    device: torch.device
    backend: str
    works: tuple[str, ...]
    models: tuple[str, ...]  # Names of shapes, or checkpoints.
    precisions: tuple[str | None, ...]
    cache_precision: str | None
    sentences: tuple[str, ...]
    batches: tuple[int, ...]
    peers: tuple[str, ...]
    repeats: int
    steps: int

    @property
    def network_precision(self) -> str:
        return "fp16" if self.device.type == "cuda" else "fp32"

    @property
    def operators(self) -> str:
        """The backend of whatever is not an exported graph."""
        return self.backend if self.backend in BACKENDS else "auto"
