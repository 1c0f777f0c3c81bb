"""Where built TensorRT engines are kept. One is valid only for its graph, profiles, GPU and version."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from .session import Profile


def engine_path(graph: Path, profiles: Sequence[Profile], device: torch.device, version: str) -> Path:
    digests = []
    for path in sorted(graph.parent.glob(f"{graph.name}*")):  # With its weights: another adapter has the same nodes.
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    key = hashlib.sha256(repr((digests, list(profiles), card, version)).encode()).hexdigest()[:32]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "cov_engine" / f"{graph.stem}-{key}.engine"
