"""The public detector."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cov_kernels import load_operators
from PIL import Image
from torch import Tensor

from ..checks import check_float, check_int, non_finite_error
from ..devices import Device, pick_device, pick_dtype, running_on
from ..files import PathLike
from ..images import ImageLike, load_image
from ..runtimes.folder import EXPORT_FILE, RUNTIMES
from ..source import Source
from .boxes import best_detections, has_area
from .checkpoint import load_model
from .classes import check_names
from .clip import Clip
from .detections import Detections
from .engine import Engine
from .exported import ExportedCliff
from .head import DRAWS, WIDTH
from .model import Cliff
from .settings import CLIP, Settings
from .vocabulary import Names, Vectors, Vocabulary, read_vectors


def resized(photo: Image.Image, short_side: int, long_side: int) -> Tensor:
    """RGB bytes [height, width, 3], as large as both limits allow."""
    scale = min(short_side / min(photo.size), long_side / max(photo.size))
    width, height = (max(1, int(side * scale + 0.5)) for side in photo.size)
    if (width, height) != photo.size:
        photo = photo.resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(photo))


class Detector:
    """Finds objects by name. `model` holds the weights; what runs is a copy, converted when the detector is made."""

    def __init__(
        self,
        model: Cliff | ExportedCliff,
        device: Device = None,
        backend: str = "auto",
        precision: str | None = None,
        *,
        vectors: Vectors | None = None,
        names: Names | None = None,
        clip: PathLike = CLIP,
        short_side: int | None = None,
        proposals: int | None = None,
    ) -> None:
        changes: dict[str, Any] = {"short_side": short_side, "proposals": proposals}
        self.model = model
        self.settings = dataclasses.replace(
            model.settings, **{name: value for name, value in changes.items() if value is not None}
        )
        self.device, dtype = pick_device(device), pick_dtype(precision) or torch.float32
        own = read_vectors(vectors, names)
        self.classes = tuple(own) or model.settings.classes
        held = dict(zip(model.settings.classes, model.vectors, strict=True))
        self._vocabulary = Vocabulary(held | own, Clip(clip, self.device))
        self.engine: Engine | ExportedCliff
        if isinstance(model, Cliff):
            self.engine = Engine(model, load_operators(backend, self.device), dtype)
        elif self.settings.proposals == model.settings.proposals:
            self.engine = model
        else:
            raise ValueError(f"the export has {model.settings.proposals} proposals built in, not {proposals}")
        self.backend = self.engine.backend

    @classmethod
    def from_pretrained(
        cls,
        checkpoint: PathLike,
        device: Device = None,
        backend: str = "auto",
        precision: str | None = None,
        **options: Any,
    ) -> "Detector":
        """`checkpoint` is the released file, a folder, a hub name or an export. `options` go to the constructor."""
        if backend in RUNTIMES or (Path(str(checkpoint)).expanduser() / EXPORT_FILE).is_file():
            exported = ExportedCliff(Source(checkpoint), backend, pick_device(device), precision)
            return cls(exported, device, backend, precision, **options)
        return cls(load_model(checkpoint), device, backend, precision, **options)

    @classmethod
    def random(
        cls, device: Device = None, backend: str = "auto", precision: str | None = None, seed: int = 0, **options: Any
    ) -> "Detector":
        """For timing: random weights, and random vectors for COCO's names."""
        model = Cliff.random(Settings(), check_int("seed", seed, 0, 2**63 - 1)).eval()
        return cls(model, device, backend, precision, **options)

    def vectors(self, classes: Sequence[str]) -> Tensor:
        """The unit text vector of each name."""
        return self._vocabulary(check_names("classes", classes))

    def __call__(
        self,
        photo: ImageLike,
        classes: Sequence[str] | None = None,
        seed: int = 0,
        threshold: float = 0.0,
        max_detections: int = 100,
    ) -> Detections:
        """The best boxes that score at least `threshold`. On one device, the seed fixes them."""
        classes = self.classes if classes is None else check_names("classes", classes)
        generator = torch.Generator(self.device).manual_seed(check_int("seed", seed, 0, 2**63 - 1))
        threshold = check_float("threshold", threshold, 0, 1)
        max_detections = check_int("max_detections", max_detections, 1)
        photo = load_image(photo)
        vectors = self._vocabulary(classes)
        pixels = resized(photo, self.settings.short_side, self.settings.long_side)

        with running_on(self.device):
            noise = torch.randn(DRAWS, self.settings.proposals, WIDTH, generator=generator, device=self.device)
            boxes, logits = self.engine(pixels.to(self.device), vectors.to(self.device), noise)
            found = _select(boxes, logits, max_detections)
        boxes = found[:, :4] / torch.tensor([pixels.shape[1], pixels.shape[0]] * 2) * torch.tensor(photo.size * 2)
        kept = has_area(boxes) & (found[:, 4] >= threshold)
        return Detections(boxes[kept].numpy(), found[kept, 4].numpy(), found[kept, 5].long().numpy(), classes)


def _select(boxes: Tensor, logits: Tensor, most: int) -> Tensor:
    """On the CPU, a row for each detection: its box, score and label."""
    if not len(boxes):
        return torch.empty(0, 6)
    if not (boxes.sum() + logits.sum()).isfinite():
        raise non_finite_error("the detector's output")
    rows, labels = best_detections(boxes, logits, most)
    return torch.column_stack([boxes[rows], logits[rows, labels].sigmoid(), labels.float()]).cpu()
