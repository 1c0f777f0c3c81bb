"""The settings of CLIFF's training, and the named ones."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..checks import check_choice, check_float, check_int

BACKBONE = "timm/resnet50.a1_in1k"
PARTS = ("backbone", "rpn", "res5", "head")


@dataclass(frozen=True)
class HeadRecipe:
    """All that the classifier's training needs, with its defaults."""

    steps: int = 900
    batch_size: int = 256
    learning_rate: float = 1e-3
    warmup: float = 0.05
    short_side: int = 224
    seed: int = 0
    bf16: bool = True
    save_every: int = 250

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("batch_size", 1), ("save_every", 1), ("short_side", 32), ("seed", 0)):
            check_int(name, getattr(self, name), least, 2**32)
        for name in ("learning_rate", "warmup"):
            check_float(name, getattr(self, name), 0, 1)

    def plan(self) -> dict[str, Any]:
        """The arguments of the training loop's `Plan`."""
        return {
            name: getattr(self, name) for name in ("steps", "learning_rate", "warmup", "bf16", "seed", "save_every")
        }

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the killed one."""
        return {key: value for key, value in asdict(self).items() if key != "save_every"}


@dataclass(frozen=True)
class DetectorRecipe(HeadRecipe):
    """The defaults are the supplement's 2x schedule and loss weights, with the released code's optimiser and sizes."""

    steps: int = 180_000
    batch_size: int = 16  # Photos with human boxes in a step, over all processes.
    pseudo_batch: int = 64  # Photos with pseudo-boxes in a step, if there are any. They are half the size.
    optimizer: str = "sgd"  # With the rate cut tenfold twice; or adamw, on a cosine.
    learning_rate: float = 0.02
    warmup: float = 1 / 180
    kl_weight: float = 2.0
    image_weight: float = 15.0
    text_weight: float = 1.0
    pseudo_weight: float = 0.1
    base_only: bool = True  # Keep only the human boxes of COCO's 48 base classes.
    short_side: int = 800
    proposals: int = 1000  # At test time; twice as many are candidates in training.
    regions: int = 512  # Sampled from a photo.
    augment: bool = True  # Flips, and short sides from 0.16 to 1.6 times `short_side`.
    parts: Sequence[str] = PARTS  # Those that train. Of the backbone, the stem and res2 never do.
    save_every: int = 1000

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("pseudo_batch", self.pseudo_batch, 1)
        for name in ("kl_weight", "image_weight", "text_weight", "pseudo_weight"):
            check_float(name, getattr(self, name), 0)
        check_int("regions", self.regions, 4)
        check_choice("optimizer", self.optimizer, ("sgd", "adamw"))
        object.__setattr__(self, "parts", sorted({check_choice("parts", part, PARTS) for part in self.parts}))


# For a few photos on a CPU: first the RPN, then the head on the features of its proposals, which are computed once.
_SMALL = DetectorRecipe(
    batch_size=1,
    pseudo_batch=1,
    optimizer="adamw",
    warmup=0.03,
    base_only=False,
    short_side=480,
    proposals=100,
    regions=64,
    augment=False,
    save_every=100,
)
DETECTOR_PRESETS = {
    "paper": DetectorRecipe(),
    "rpn": replace(_SMALL, parts=("rpn",), steps=800, learning_rate=5e-4, image_weight=0),
    "head": replace(_SMALL, parts=("head",), steps=3000, learning_rate=2e-4),
}
