"""What a detector needs besides its weights."""

from dataclasses import dataclass

from ..checks import check_int
from .classes import COCO, check_names

CLIP = "openai/clip-vit-base-patch32"


@dataclass(frozen=True)
class Settings:
    """The defaults are the released model's."""

    classes: tuple[str, ...] = COCO  # The names of the vectors that the checkpoint holds.
    short_side: int = 800
    proposals: int = 1000
    late_stride: bool = False  # res3 and res4 stride in their 3x3 convolution, as timm's and torchvision's weights do.

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", check_names("classes", self.classes))
        check_int("short_side", self.short_side, 32, 4096)
        check_int("proposals", self.proposals, 1, 6000)

    @property
    def long_side(self) -> int:
        return round(self.short_side * 1333 / 800)
