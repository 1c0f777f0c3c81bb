"""What a benchmark times: the detector and the plain transcription, on the same weights and photo."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ..devices import running_on
from .detector import Detector, resized
from .engine import Engine
from .head import DRAWS, WIDTH
from .model import Cliff
from .plain import PlainCliff

Run = Callable[[], object]


@dataclass(frozen=True)
class Contest:
    ours: Run
    plain: Run


def sample_photo(short_side: int) -> Image.Image:
    """A real photo at 4:3, COCO's commonest shape, and already at the detector's size."""
    from skimage import data

    return Image.fromarray(data.coffee()).resize((round(short_side * 4 / 3), short_side))


def contests(detector: Detector) -> dict[str, Contest]:
    """`whole` is from a PIL photo to arrays on the host; `head` from region features to logits; and the other stages.

    The plain side is float32 eager PyTorch with its default settings. Each run waits for the device.
    """
    device, engine, settings = detector.device, detector.engine, detector.settings
    if settings.late_stride or not (isinstance(engine, Engine) and isinstance(detector.model, Cliff)):
        raise ValueError("the plain transcription needs weights in the released layout, as Detector.random() has")
    weights = {name: tensor.to(device) for name, tensor in detector.model.state_dict().items()}
    plain, photo = PlainCliff(weights, settings.proposals), sample_photo(settings.short_side)
    generator = torch.Generator(device)

    def draw() -> torch.Tensor:
        return torch.randn(DRAWS, settings.proposals, WIDTH, generator=generator.manual_seed(0), device=device)

    def upload() -> torch.Tensor:
        return resized(photo, settings.short_side, settings.long_side).to(device)

    def plain_whole() -> list[np.ndarray]:
        return [each.cpu().numpy() for each in plain(upload(), draw())]

    def waiting(run: Run) -> Run:
        def timed() -> object:
            with running_on(device):
                result = run()
                if device.type == "cuda":
                    torch.cuda.synchronize()
            return result

        return timed

    with running_on(device):
        pixels, noise, vectors = upload(), draw(), detector.model.vectors.to(device)
        size = (photo.height, photo.width)
        features = engine.features(pixels)
        boxes = engine.proposals(features, size, settings.proposals)
        regions = engine.regions(features, boxes)
        wide_features, wide_regions = features.float().contiguous(), regions.float()
    runs: dict[str, tuple[Run, Run]] = {
        "whole": (lambda: detector(photo, settings.classes), plain_whole),
        "head": (
            lambda: engine.head(regions, vectors, noise),
            lambda: plain.head(wide_regions, noise[:, : len(boxes)]),
        ),
        "backbone": (lambda: engine.features(pixels), lambda: plain.features(pixels)),
        "proposals": (
            lambda: engine.proposals(features, size, settings.proposals),
            lambda: plain.proposals(wide_features, *size),
        ),
        "res5": (lambda: engine.regions(features, boxes), lambda: plain.regions(wide_features, boxes)),
    }
    return {name: Contest(waiting(ours), waiting(theirs)) for name, (ours, theirs) in runs.items()}
