"""Reading pictures as a viewer shows them, and saving them."""

import io
import os
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from .checks import check_pixels, first_line
from .files import PathLike, replacing
from .large_jpeg import open_jpeg

ImageLike = Any  # A path, a file's bytes, a PIL image, or a NumPy or torch array.

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# `Image.open` stops at 179 megapixels, below a phone's 200, and its limit is the whole process's to set.
LARGE_FORMATS: dict[bytes, Callable[[BinaryIO], Image.Image]] = {b"\xff\xd8\xff": open_jpeg, b"\x89PN": PngImageFile}


def load_image(image: ImageLike) -> Image.Image:
    """An upright 8-bit sRGB image, with any transparency laid over white."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        if path.is_dir():
            raise ValueError(f"{image} is a folder, not an image")
        with path.open("rb") as file:
            return _decode(file, str(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode(io.BytesIO(image), f"the {len(image)} bytes given")
    if isinstance(image, Image.Image):
        return _decode(image, "the PIL image")
    if hasattr(image, "detach"):
        image = image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if isinstance(image, np.ndarray):
        return _decode(_from_array(image), "the array")
    raise ValueError(f"an image is a path, bytes, a PIL image or an array, not {type(image).__name__} {image!r:.60}")


def load_grey(path: Path) -> np.ndarray:
    """A grey file's own numbers, upright: uint16 if it has more than 8 bits, else uint8."""
    with path.open("rb") as file:
        image = _decode(file, str(path), lambda image: image)
    if image.mode == "F":
        raise ValueError(f"{path} holds floats; save it with 8-bit or 16-bit integers, such as depth in millimetres")
    return (
        np.asarray(image).clip(0, 65535).astype(np.uint16) if image.mode[0] == "I" else np.asarray(image.convert("L"))
    )


def _open(file: BinaryIO) -> Image.Image:
    reader = LARGE_FORMATS.get(file.read(3))
    file.seek(0)
    Image.init()
    formats = [kind for kind in FORMATS if kind in Image.OPEN]
    try:
        return reader(file) if reader else Image.open(file, formats=formats)
    except UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of {', '.join(formats)}") from None


def _decode(source: Any, name: str, convert: Callable[[Image.Image], Image.Image] | None = None) -> Image.Image:
    try:
        image = source if isinstance(source, Image.Image) else _open(source)
        check_pixels(*image.size)
        return (convert or _to_srgb)(ImageOps.exif_transpose(image))
    except MemoryError:
        raise ValueError(f"cannot read {name}: there is not enough memory for its pixels") from None
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise ValueError(f"cannot read {name}: {first_line(error)}") from error


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255.
        values, key = np.asarray(image), image.info.get("transparency")
        image = Image.fromarray(_to_bytes(values, 1 if image.mode == "F" else 65535))
        if key is not None:
            image.putalpha(Image.fromarray(values != key))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    space = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != space:
        image = (image if alpha is None else image.convert("RGBA")).convert(space)
    if profile:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # An editor that changes the mode often leaves the old profile behind; viewers ignore it then.
        if embedded.profile.xcolor_space.strip() == {"L": "GRAY"}.get(space, space):
            image = (
                ImageCms.profileToProfile(image, embedded, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
            )
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # The rotation and the profile are spent, and must not be applied again.
    return image


def _to_bytes(values: np.ndarray, white: int) -> np.ndarray:
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"{values.dtype} pixels must lie in [0, {white}], not [{values.min()}, {values.max()}]")
    return np.rint(values.astype(np.float32) * np.float32(255 / white)).astype(np.uint8)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim not in (2, 3) or not array.size:
        raise ValueError(f"an image array is [H, W], [H, W, C] or [C, H, W], not {list(array.shape)}")
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        if first == last:
            raise ValueError(f"cannot tell which axis of {list(array.shape)} has the 1, 3 or 4 channels")
        array = array.transpose(1, 2, 0) if first else array
        array = array[..., 0] if array.shape[2] == 1 else array
    if array.dtype.kind in "fb":
        array = _to_bytes(array, 1)
    elif array.dtype.kind == "u" and array.dtype.itemsize == 2:
        array = _to_bytes(array, 65535)
    elif array.dtype != np.uint8:
        raise ValueError(f"the range of {array.dtype} pixels is ambiguous; use uint8, uint16, or floats in [0, 1]")
    return Image.fromarray(np.ascontiguousarray(array))


def list_images(folder: Path) -> list[Path]:
    """The image files in and below a folder, in order, leaving out hidden ones."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
    suffixes |= {".heic", ".heif"}  # Unreadable, but a phone's photos should be reported and not passed over.
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def contact_sheet(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Pictures side by side, each at the size of the first."""
    width, height = rows[0][0].size
    sheet = Image.new("RGB", (width * max(map(len, rows)), height * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            sheet.paste(image.resize((width, height)), (x * width, y * height))
    return sheet


def output_names(paths: Sequence[Path]) -> list[Path]:
    """A PNG name for each relative path, no two alike even where the file system ignores case."""
    stems = Counter(path.with_suffix("").as_posix().casefold() for path in paths)
    taken: set[str] = set()
    names = []
    for path in paths:
        stem = path.stem if stems[path.with_suffix("").as_posix().casefold()] == 1 else path.name
        tries = (path.with_name(f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in count(1))
        names.append(next(name for name in tries if name.as_posix().casefold() not in taken))
        taken.add(names[-1].as_posix().casefold())
    return names


def check_image_path(path: PathLike) -> None:
    if Image.registered_extensions().get(Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"{path} does not end in an image format's extension, such as .png, .jpg or .gif")


def save_image(image: Image.Image, path: PathLike, **options: Any) -> None:
    check_image_path(path)
    with replacing(path) as partial:
        image.save(partial, **options)
