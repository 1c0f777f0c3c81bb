"""From class names to unit text vectors: a user's own first, then the checkpoint's, then CLIP's."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..checks import first_line, summarise
from ..files import PathLike
from .classes import COCO, check_names, spelling
from .clip import Clip
from .head import WIDTH

Vectors = PathLike | np.ndarray | Mapping[str, Any]
Names = PathLike | Sequence[str]


def read_names(path: PathLike) -> tuple[str, ...]:
    """A name on each line of a text file."""
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return check_names(str(path), [line.strip() for line in lines if line.strip()])


def read_vectors(vectors: Vectors | None, names: Names | None) -> dict[str, Tensor]:
    """A mapping, or rows and their names. Eighty rows with no names are COCO's, in the order of their ids."""
    if vectors is None:
        if names is not None:
            raise ValueError(f"names={names!r:.80} are for the rows of `vectors`, and none were given")
        return {}
    what = str(vectors) if isinstance(vectors, str | os.PathLike) else "vectors"
    try:
        if isinstance(vectors, Mapping):
            names, rows = list(vectors), np.array([np.asarray(row) for row in vectors.values()], np.float32)
        elif isinstance(vectors, str | os.PathLike):
            with Path(vectors).expanduser().open("rb") as file:
                rows = np.lib.format.read_array(file).astype(np.float32)
        else:
            rows = np.array(vectors, np.float32)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} is not a table of numbers, as numpy.save writes: {first_line(error)}") from None
    if rows.ndim != 2 or rows.shape[1] != WIDTH:
        raise ValueError(f"{what} has the shape {list(rows.shape)}, not a row of {WIDTH} numbers for each class")
    if names is None and len(rows) != len(COCO):
        raise ValueError(f"{what} has {len(rows)} rows; give their names too, one on each line of a text file")
    names = read_names(names) if isinstance(names, str | os.PathLike) else COCO if names is None else names
    names = check_names("names", names)
    if len(names) != len(rows):
        raise ValueError(f"{what} has {len(rows)} rows, and there are {len(names)} names")
    if bad := [name for name, row in zip(names, rows, strict=True) if not (np.isfinite(row).all() and row.any())]:
        raise ValueError(f"in {what}, the vector of {summarise(bad)} is zero or not finite")
    return dict(zip(names, functional.normalize(torch.from_numpy(rows), dim=1), strict=True))


class Vocabulary:
    def __init__(self, known: Mapping[str, Tensor], clip: Clip) -> None:
        """Of two spellings of a name in `known`, the later counts."""
        self._known, self._clip = {spelling(name): vector for name, vector in known.items()}, clip

    def __call__(self, names: Sequence[str]) -> Tensor:
        """[names, WIDTH]. A name goes through CLIP once."""
        names = [spelling(name) for name in names]
        if new := [name for name in names if name not in self._known]:
            try:
                self._known |= zip(new, self._clip.texts(new), strict=True)
            except FileNotFoundError as error:
                raise FileNotFoundError(
                    f"there is no vector for {summarise(new)}; give your own vectors, or CLIP's folder: {error}"
                ) from error
        return torch.stack([self._known[name] for name in names])
