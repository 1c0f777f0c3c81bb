"""CLIP's vectors of crops, the image loss's targets: computed once, and kept on disk."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..files import replacing
from ..weights import map_tensors
from .clip import Clip
from .data import Photo
from .head import WIDTH

VERSION = 1
PER_PHOTO = 5
SHARD = 256  # Photos in a file, which is the most that a killed run loses.


def crop_boxes(photo: Photo) -> Tensor:
    """The best five, by score and then by area."""
    ranked = sorted(photo.clipped(), key=lambda box: (box.score, math.prod(box.bbox[2:])))
    return torch.tensor([box.corners for box in ranked[-PER_PHOTO:]]).view(-1, 4).float()


def crop_vectors(photos: Sequence[Photo], clip: Clip, cache: Path) -> list[Tensor]:
    """For each photo, a vector for each of `crop_boxes`. A file's name is a hash of all that went into it."""
    found: list[Tensor] = []
    for start in tqdm(range(0, len(photos), SHARD), "CLIP crops", unit="shard", disable=None):
        shard = [(photo, crop_boxes(photo)) for photo in photos[start : start + SHARD]]
        inputs = [(photo.path.resolve(), photo.path.stat().st_mtime_ns, boxes.tolist()) for photo, boxes in shard]
        digest = hashlib.sha256(repr((str(clip.source), inputs)).encode()).hexdigest()[:24]
        path = cache / f"crops-v{VERSION}-{digest}.safetensors"
        if not path.exists():
            vectors = torch.cat([_encode(photo, boxes, clip) for photo, boxes in shard]).half()
            with replacing(path) as partial:
                save_file({"vectors": vectors}, partial, {"version": str(VERSION)})
        found += map_tensors(path)["vectors"].split([len(boxes) for _, boxes in shard])
    return found


def _encode(photo: Photo, boxes: Tensor, clip: Clip) -> Tensor:
    if not len(boxes):
        return torch.empty(0, WIDTH)
    picture = photo.load()
    corners = ((int(x0), int(y0), math.ceil(x1), math.ceil(y1)) for x0, y0, x1, y1 in boxes.tolist())
    return clip.images([picture.crop(each) for each in corners])
