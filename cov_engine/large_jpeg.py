"""Opening a JPEG of more pixels than Pillow allows. Its limit is the whole process's to set, so we leave that alone."""

import io
from typing import BinaryIO

from PIL.JpegImagePlugin import JpegImageFile

from .checks import check_pixels

TABLES_AND_NOTES = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)}
FRAME_HEADERS = {0xFFC0, 0xFFC1, 0xFFC2}
LARGE = 2**26  # Pillow warns from 89 megapixels on.


def open_jpeg(file: BinaryIO) -> JpegImageFile:
    """Pillow parses a large one's header as if it had one pixel."""

    def number() -> int:
        return int.from_bytes(file.read(2))

    file.seek(2)
    while (marker := number()) in TABLES_AND_NOTES:
        file.seek(max(number() - 2, 0), io.SEEK_CUR)
    at = file.seek(3, io.SEEK_CUR)  # Past a frame header's length and bit depth.
    height, width = number(), number()
    file.seek(0)
    if marker not in FRAME_HEADERS or width * height < LARGE:
        return JpegImageFile(file)

    check_pixels(width, height)
    copy = io.BytesIO(file.read())
    with copy.getbuffer() as data:
        size, data[at : at + 4] = bytes(data[at : at + 4]), b"\0\1\0\1"
        image = JpegImageFile(copy)
        data[at : at + 4] = size
    image._size = width, height
    image.tile = [tile._replace(extents=(0, 0, width, height)) for tile in image.tile]
    return image
