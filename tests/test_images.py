import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cov_engine import load_image
from cov_engine.images import list_images, output_names

from .helpers import photo, pixels


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_every_form_of_the_same_picture_reads_alike(tmp_path):
    image = photo()
    array, path = np.asarray(image), tmp_path / "a png named.JPG"
    path.write_bytes(saved(image))
    tensor = torch.tensor(array).permute(2, 0, 1)
    for form in (
        path,
        str(path),
        saved(image),
        image,
        array,
        array / 255,
        array.astype(np.uint16) * 257,
        tensor,
        tensor / 255,
    ):
        assert np.array_equal(load_image(form), array)


def test_exif_rotation_is_applied_once():
    exif = Image.Exif()
    exif[274] = 6
    upright = load_image(saved(photo().transpose(Image.ROTATE_90), exif=exif))
    assert np.array_equal(upright, photo())
    assert np.array_equal(load_image(upright), photo())


def test_16_bit_grey_is_scaled_and_transparency_is_white():
    assert pixels(load_image(saved(Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)))))[0, :, 1].tolist() == [
        0,
        128,
        255,
    ]
    clear = np.array([[[10, 20, 30, 0], [10, 20, 30, 255]]], np.uint8)
    for image in (Image.fromarray(clear), Image.fromarray(clear).quantize()):
        assert pixels(load_image(saved(image))).tolist() == [[[255, 255, 255], [10, 20, 30]]]


def test_real_files_read_as_a_viewer_shows_them(data):
    files = list_images(data / "images")
    assert len(files) >= 70
    assert {load_image(path).mode for path in files} == {"RGB"}
    first, *others = (
        pixels(load_image(path).resize((60, 40))) for path in sorted((data / "images" / "exif").glob("Land*"))
    )
    assert len(others) == 7
    assert max(np.abs(first - other).mean() for other in others) < 2


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"not an image", "not an image"),
        (saved(photo(), "JPEG")[:-900], "truncated"),
        (np.full((8, 8), 200.0), r"must lie in \[0, 1\]"),
        (np.full((8, 8), np.nan), "nan"),
        (np.zeros((8, 8), np.int64), "ambiguous"),
        (np.zeros((3, 8, 3), np.uint8), "cannot tell which axis"),
        (np.zeros((1, 3, 8, 8), np.uint8), r"\[1, 3, 8, 8\]"),
        (Image.new("RGB", (0, 4)), "empty"),
        (None, "NoneType"),
        (Path(__file__).parent, "a folder"),
    ],
    ids=range(10),
)
def test_bad_images_name_their_cause(image, message):
    with pytest.raises(ValueError, match=message):
        load_image(image)


def test_no_two_inputs_share_an_output():
    names = output_names([Path(name) for name in ("a.jpg", "A.png", "a.jpg", "b.v2.jpg", "x/a.jpg", "a.jpg.png")])
    assert list(map(str, names)) == ["a.jpg.png", "A.png.png", "a.jpg-2.png", "b.v2.png", "x/a.png", "a.jpg-3.png"]
