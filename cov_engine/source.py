"""Where a model's files come from: a folder, or a repository on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from .checks import first_line
from .files import PathLike, read_json


class Source:
    def __init__(self, location: PathLike) -> None:
        if not isinstance(location, str | os.PathLike):
            raise ValueError(f"a model is given as a folder or a hub name, not {location!r}")
        folder = Path(location).expanduser()
        self.folder = folder.resolve() if folder.is_dir() else None
        self.location = str(self.folder or location)
        if folder.is_file():
            raise ValueError(f"{location} is a file; give the folder that holds it")
        if not self.folder and not (isinstance(location, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location)):
            raise FileNotFoundError(f"there is no folder {location}")

    def __str__(self) -> str:
        return self.location

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists. From the hub, only that one is downloaded."""
        return next(filter(None, map(self._fetch, names)), None)

    def require(self, *names: str) -> Path:
        path = self.find(*names)
        if path is None:
            cause = "" if self.folder else " (or the hub cannot be reached, and the file is not cached)"
            raise FileNotFoundError(f"{self} has no {' or '.join(names)}{cause}")
        return path

    def json(self, *names: str) -> dict[str, Any]:
        return read_json(self.require(*names))

    def _fetch(self, name: str) -> Path | None:
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.location, name))
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            raise FileNotFoundError(
                f"{self} is neither a folder nor a hub repository that can be read: {first_line(error)}"
            ) from error
