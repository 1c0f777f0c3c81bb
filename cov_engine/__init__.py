"""A fast engine for Chain-of-Vision."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cliff.detections import Detections
    from .cliff.detector import Detector
    from .diffusion.chain import Chain
    from .diffusion.interpolator import Interpolator
    from .images import load_image
    from .lvm.decoder import Decoder
    from .lvm.tokenizer import Tokenizer
    from .pipeline import Pipeline
    from .result import Result

__version__ = "0.1.0"
__all__ = [
    "Chain",
    "Decoder",
    "Detections",
    "Detector",
    "Interpolator",
    "Pipeline",
    "Result",
    "Tokenizer",
    "load_image",
]

_HOMES = {
    "Chain": ".diffusion.chain",
    "Decoder": ".lvm.decoder",
    "Detections": ".cliff.detections",
    "Detector": ".cliff.detector",
    "Interpolator": ".diffusion.interpolator",
    "Pipeline": ".pipeline",
    "Result": ".result",
    "Tokenizer": ".lvm.tokenizer",
    "load_image": ".images",
}


def __getattr__(name: str) -> Any:
    # torch and diffusers take seconds to import, so each name is loaded on first use.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
