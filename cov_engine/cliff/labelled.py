"""Pictures with one class each: a .npz file, or a folder with a subfolder for each class."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..checks import first_line, summarise
from ..images import list_images
from .classes import check_names, spelling


@dataclass(frozen=True)
class Labelled:
    images: Sequence[Path] | np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]

    @classmethod
    def read(cls, path: Path) -> "Labelled":
        if path.is_dir():
            files = list_images(path)
            folders = [file.relative_to(path).parts[:-1] for file in files]
            if not files or not all(folders):
                raise ValueError(f"{path} must hold its pictures in a subfolder for each class")
            classes, labels = np.unique([parts[0] for parts in folders], return_inverse=True)
            return cls(files, labels, check_names(f"the subfolders of {path}", classes.tolist()))
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
                images, labels, classes = (arrays[name] for name in ("images", "labels", "classes"))
        except (KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a .npz of images, labels and classes: {first_line(error)}") from None
        names, labels = check_names(f"the classes of {path}", classes.astype(str).tolist()), labels.ravel()
        if not 0 < len(labels) == len(images) or not np.isin(labels, range(len(names))).all():
            raise ValueError(f"{path} needs a label from 0 to {len(names) - 1} for each of its {len(images)} images")
        return cls(images, labels.astype(np.int64), names)

    def in_order_of(self, classes: tuple[str, ...]) -> "Labelled":
        """The same pictures, labelled with places in `classes`."""
        places = {spelling(name): place for place, name in enumerate(classes)}
        if unknown := [name for name in self.classes if spelling(name) not in places]:
            raise ValueError(f"the model has no class {summarise(unknown)}")
        return Labelled(self.images, np.array([places[spelling(name)] for name in self.classes])[self.labels], classes)
