"""A sequence of frames from a source to a target."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..files import PathLike
from ..images import contact_sheet, save_image


@dataclass(frozen=True)
class Chain:
    frames: list[Image.Image]  # The source, the intermediates, the target.

    def strip(self) -> Image.Image:
        return contact_sheet([self.frames])

    def save(self, path: PathLike) -> None:
        """An animation if the name ends in `.gif`; otherwise the frames side by side."""
        if Path(path).suffix.lower() != ".gif":
            save_image(self.strip(), path)
            return
        first, *rest = (frame.resize(self.frames[0].size) for frame in self.frames)
        milliseconds = [800, *[300] * (len(rest) - 1), 800]
        save_image(first, path, save_all=True, append_images=rest, duration=milliseconds, loop=0)
