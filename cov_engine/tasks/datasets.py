"""Finding the items of a data set. Nothing here opens a picture."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import read_json
from ..images import list_images

# Folders of sources and targets, as data sets name them.
LAYOUTS = (
    ("sources", "targets"),
    ("source", "target"),
    ("low", "high"),
    ("images", "boundaries"),
    ("rgb", "depth"),
    ("rgb", "disparity"),
    ("rgb", "normals"),
)
COCO_FIELDS = {"segmentation": "segmentation", "pose": "keypoints"}


@dataclass(frozen=True)
class Item:
    name: str
    source: Path
    target: Path | None = None
    kind: str = ""  # The targets' folder name, where a data set's layout gives it a meaning.
    annotations: tuple[dict[str, Any], ...] | None = None  # COCO's, with the size of picture that they are for.
    size: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(self.source)

    def target_file(self) -> Path:
        if self.target is None:
            raise ValueError("it has no target file")
        return self.target


@dataclass(frozen=True)
class Dataset:
    name: str  # Where it lies, so that shards can tell it from another one with the same file names.
    items: list[Item] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # The cause, by file.

    @classmethod
    def find(cls, task: str, data: Path, targets: Path | None = None, split: str | None = None) -> "Dataset":
        """`data` is a folder of sources matched by name with `targets`, a folder in a known layout, or COCO JSON.

        With COCO JSON, `targets` is the folder of photos, if that is not where COCO puts it.
        """
        for path in filter(None, (data, targets)):
            if not path.exists():
                raise FileNotFoundError(f"there is no {path}")
        dataset = _coco(task, data, targets) if data.is_file() else _folders(task, data, targets, split or "")
        if not dataset.items:
            causes = "".join(f"; {name}: {cause}" for name, cause in list(dataset.skipped.items())[:2])
            raise ValueError(f"found nothing for the task {task} in {data}{causes}")
        return dataset


def _folders(task: str, data: Path, targets: Path | None, split: str) -> Dataset:
    if targets:
        return _match(data / split, targets / split)
    layouts = [(data / a, data / b) for a, b in LAYOUTS if (data / a).is_dir() and (data / b).is_dir()]
    if task == "colorization" and not any(b.name.startswith("target") for _, b in layouts):
        folder = next((b if b.name == "high" else a for a, b in layouts), data) / split
        return Dataset(
            str(folder.resolve()), [Item(path.relative_to(folder).as_posix(), path) for path in list_images(folder)]
        )
    if not layouts:
        known = ", ".join(f"{a}/ + {b}/" for a, b in LAYOUTS)
        raise ValueError(f"{data} has none of the layouts {known}; give a folder of sources and a folder of targets")
    sources, targets = layouts[-1] if task == "normal" else layouts[0]
    if not split and {"train", "val"} <= {path.name for path in sources.iterdir()}:
        raise ValueError(f"{sources} holds a train and a val split; choose one with --split")
    return _match(sources / split, targets / split)


def _match(sources: Path, targets: Path) -> Dataset:
    """Files pair by their path below the folder, whatever their extensions and letter case."""
    found: dict[str, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, (folder, other) in enumerate(((sources, targets), (targets, sources))):
        for path in list_images(folder):
            if folder not in other.parents or other not in path.parents:  # One folder may lie inside the other.
                found[path.relative_to(folder).with_suffix("").as_posix().casefold()][side].append(path)
    dataset = Dataset(f"{sources.resolve()} and {targets.resolve()}")
    kind = next((part for part in reversed(targets.parts[-2:]) if part in ("boundaries", "disparity")), "")
    for name, (left, right) in found.items():
        if len(left) == len(right) == 1:
            dataset.items.append(Item(name, left[0], right[0], kind))
        elif left and right:
            dataset.skipped.update({str(path): "several files have this name" for path in left + right})
        else:
            cause = f"no {'target' if left else 'source'} of this name in {targets if left else sources}"
            dataset.skipped.update({str(path): cause for path in left + right})
    return dataset


def coco_photos(path: Path, photos: Path | None) -> Path:
    # annotations/instances_val2017.json goes with val2017/.
    photos = photos or path.resolve().parent.parent / path.stem.rpartition("_")[2]
    if not photos.is_dir():
        raise FileNotFoundError(f"the photos of {path} are not in {photos}; give their folder after the JSON file")
    return photos


def _coco(task: str, path: Path, photos: Path | None) -> Dataset:
    content, photos = read_json(path), coco_photos(path, photos)
    if task not in (*COCO_FIELDS, "colorization"):
        raise ValueError(f"COCO JSON has no targets for the task {task}")
    try:
        annotations = defaultdict(list)
        for annotation in content["annotations"]:
            value = annotation.get(COCO_FIELDS.get(task))
            if value and (task != "pose" or any(value[2::3])):
                annotations[annotation["image_id"]].append(annotation)
        dataset = Dataset(str(path.resolve()))
        for image in content["images"]:
            name, own = image["file_name"], tuple(annotations[image["id"]])
            if own or task == "colorization":
                dataset.items.append(Item(name, photos / name, annotations=own, size=(image["width"], image["height"])))
            else:
                dataset.skipped[str(photos / name)] = f"no annotation with {COCO_FIELDS[task]}"
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not COCO JSON: it lacks {error}") from None
    return dataset
