"""What a detector found, as arrays, as a drawing and as COCO annotations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..images import ImageLike, load_image
from ..tasks.coco import hue

GOLDEN = 0.618034  # Steps of this much keep neighbouring classes' hues apart.


@dataclass(frozen=True, eq=False)
class Detections:
    """Best first."""

    boxes: np.ndarray  # [N, 4]: x0, y0, x1, y1 in the upright photo's pixels.
    scores: np.ndarray  # [N], from 0 to 1.
    labels: np.ndarray  # [N]: places in `classes`.
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def draw(self, photo: ImageLike, threshold: float = 0.5) -> Image.Image:
        """A copy of the photo, with the boxes that score at least `threshold`."""
        picture = load_image(photo).copy()
        pen, line = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 320))
        font = ImageFont.load_default(max(10, 6 * line))
        for index in np.flatnonzero(self.scores >= threshold)[::-1]:
            box, label = self.boxes[index].tolist(), self.labels[index]
            colour, text = hue(label * GOLDEN), f"{self.classes[label]} {self.scores[index]:.2f}"
            pen.rectangle(box, outline=colour, width=line)
            corner = (box[0] + line, box[1] + line)
            pen.rectangle(pen.textbbox(corner, text, font, stroke_width=line), fill=colour)
            pen.text(corner, text, "black", font)
        return picture

    def to_coco(self, image_id: Any, category_ids: Sequence[Any]) -> list[dict[str, Any]]:
        """Entries of COCO's results format. `category_ids` has one for each of `classes`."""
        boxes = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]]).astype(float).round(2)
        return [
            {"image_id": image_id, "category_id": category_ids[label], "bbox": box, "score": score}
            for box, score, label in zip(boxes.tolist(), self.scores.tolist(), self.labels, strict=True)
        ]
