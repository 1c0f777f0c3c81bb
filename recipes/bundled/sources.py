"""Where each task's data lies once `write_datasets` has run, and how much of it is used."""

from dataclasses import dataclass
from pathlib import Path

from cov_engine.tasks import TASKS
from cov_engine.tasks.datasets import Dataset

PARTS, PART_PAIRS = 5, 5000  # The large sets are in parts, so that they can be prepared side by side.
BASE_INTERMEDIATES = dict.fromkeys(TASKS, 2) | {"segmentation": 0, "edge": 0}  # What the base model sees most of.
# The adapters'. The card says how they were chosen.
INTERMEDIATES = BASE_INTERMEDIATES | {"low_light": 1, "depth": 1, "pose": 1, "normal": 1, "colorization": 0}


@dataclass(frozen=True)
class Data:
    task: str
    label: str
    path: Path
    second: Path | None = None
    split: str | None = None
    crops: int = 1
    base_only: bool = False

    @property
    def name(self) -> str:
        return f"{self.task}-{self.label}"

    def find(self) -> Dataset:
        return Dataset.find(self.task, self.path, self.second, self.split)

    def arguments(self) -> list[object]:
        """As `prepare` and `eval` take them."""
        paths = filter(None, (self.path, self.second))
        return [*paths, "--task", self.task, *(("--split", self.split) if self.split else ())]


def scenes(made: Path, split: str) -> list[Data]:
    folder = made / "scenes" / split
    drawn = [Data(task, "generated", folder / "annotations" / "scenes_rgb.json") for task in ("segmentation", "pose")]
    return [*drawn, Data("depth", "generated", folder), Data("normal", "generated", folder)]


def colour_photos(made: Path) -> Data:
    return Data("colorization", "photos", made / "colour")


def drawn_data(data: Path, made: Path) -> list[Data]:
    """The training sets whose targets are not photos."""
    coco, depth = made / "coco" / "annotations", data / "depth"
    return [
        Data("edge", "bsds", data / "bsds500", split="train", crops=8),
        *scenes(made, "train"),
        Data("segmentation", "coco", coco / "instances_train.json", crops=4),
        Data("pose", "coco", coco / "person_keypoints_train.json", crops=2),
        Data("depth", "middlebury", depth / "middlebury", crops=12),
        Data("depth", "7scenes", depth / "7scenes", crops=12),
        Data("normal", "7scenes", depth / "7scenes", crops=16),
    ]


def training_data(data: Path, made: Path) -> list[Data]:
    return [
        # The adapter does best where over half of its pairs have the photographer's own exposure.
        *(Data("low_light", f"levelled{part}", made / f"levelled{part}", base_only=part > 0) for part in range(PARTS)),
        *(Data("edge", f"taught{part}", made / f"taught{part}") for part in range(PARTS)),
        Data("low_light", "lol", made / "lol" / "train", crops=48),
        colour_photos(made),
        *drawn_data(data, made),
    ]


def test_data(data: Path, made: Path) -> list[Data]:
    coco, nyu = made / "coco" / "annotations", data / "depth" / "nyu"
    return [
        Data("low_light", "lol", made / "lol" / "test"),
        Data("colorization", "bsds", data / "bsds500", split="val"),
        Data("edge", "bsds", data / "bsds500", split="val"),
        *scenes(made, "test"),
        Data("segmentation", "coco", coco / "instances_test.json"),
        Data("pose", "coco", coco / "person_keypoints_test.json"),
        Data("depth", "nyu", nyu),
        Data("normal", "nyu", nyu / "rgb", nyu / "depth"),
    ]
