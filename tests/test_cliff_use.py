"""The detector as its users meet it: checkpoints, names, the command and the export."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cov_engine import Detector
from cov_engine.cliff.checkpoint import load_model, save_model
from cov_engine.cliff.classes import BASE, COCO, COCO_IDS, NOVEL

from . import tiny_cliff
from .helpers import photo, pixels
from .test_cli import run
from .tiny_cliff import cliff


def light(**options):
    """Quick to make: the torch backend packs no weights."""
    return Detector(cliff(), "cpu", "torch", **options)


def assert_same(found, expected, tolerance=0):
    assert found.names == expected.names
    np.testing.assert_allclose(found.scores, expected.scores, rtol=0, atol=tolerance)
    np.testing.assert_allclose(found.boxes, expected.boxes, rtol=0, atol=20 * tolerance)


@pytest.fixture(scope="module")
def detector():
    return light()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(cliff(), path := tmp_path_factory.mktemp("cliff"))
    return path


def test_cocos_classes(data):
    categories = json.loads((data / "coco/annotations/instances_val2017.json").read_text())["categories"]
    assert {each["name"]: each["id"] for each in categories} == COCO_IDS
    assert sorted(map(COCO.index, NOVEL)) == [4, 5, 15, 16, 19, 20, 25, 27, 31, 36, 41, 43, 55, 57, 66, 71, 76]
    assert len(BASE) == 48


def test_the_released_file_opens_with_all_that_detectron2_saves(tmp_path, detector):
    weights = cliff().state_dict() | {"pixel_mean": torch.zeros(3, 1, 1)}
    torch.save({"model": weights, "optimizer": {"param_groups": [{"lr": 0.1}]}, "iteration": 9}, tmp_path / "c.pth")
    opened = Detector.from_pretrained(tmp_path / "c.pth", "cpu", "torch", short_side=96, proposals=12)
    assert_same(opened(photo(), ["cup", "cat"]), detector(photo(), ["cup", "cat"]))


def test_bad_checkpoints_are_named_and_never_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": Touches()}, tmp_path / "code.pth")
    (tmp_path / "bare.pth").write_bytes(pickle.dumps(Touches()))
    torch.save({"model": {"backbone.stem.conv1.weight": torch.zeros(1)}}, tmp_path / "part.pth")
    for name, cause in (("code", "more than tensors"), ("bare", "not a file of weights"), ("part", "lacks the")):
        with pytest.raises(ValueError, match=f"{name}.pth.*{cause}"):
            load_model(tmp_path / f"{name}.pth")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError, match=r"models/absent\.pth"):
        load_model("models/absent.pth")


def test_the_seed_alone_fixes_the_answer(detector):
    state = torch.get_rng_state()
    first, other, again = (detector(photo(), ["cup"], seed) for seed in (1, 2, 1))
    assert_same(first, again)
    assert first.scores[0] != other.scores[0]
    assert torch.equal(state, torch.get_rng_state())
    kept = detector(photo(), ["cup"], 1, threshold=float(first.scores[2]))
    assert kept.scores.tolist() == first.scores[:3].tolist()


@pytest.mark.parametrize("size", [(1, 1), (700, 2), (3, 90)])
def test_boxes_lie_in_a_photo_of_any_shape(detector, size):
    boxes = detector(photo(size=size), ["cup"]).boxes
    assert len(boxes)
    assert ((boxes >= 0) & (boxes <= size * 2)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": "cup"}, "list of names.*'cup'"),
        ({"classes": []}, "empty"),
        ({"classes": ["cup", " "]}, "' ', which is not a name"),
        ({"classes": ["cup", "Cup"]}, "'cup' 2 times"),
        ({"seed": -1}, "seed.*-1"),
        ({"threshold": 50}, "threshold.*50"),
    ],
)
def test_bad_arguments(detector, options, message):
    with pytest.raises(ValueError, match=message):
        detector(photo(), **options)


def test_damaged_weights_raise(folder):
    model = load_model(folder)
    model.head.proj.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        Detector(model, "cpu", "torch")(photo())


def test_own_vectors_come_first_and_are_normalised(tmp_path, detector):
    np.save(tmp_path / "v.npy", 9 * detector.vectors(["dog", "cup"]).numpy())
    (tmp_path / "n.txt").write_bytes("\ufeffcat\r\n\r\nCafé_mug \r\n".encode())
    own = light(vectors=tmp_path / "v.npy", names=tmp_path / "n.txt")
    assert own.classes == ("cat", "Café_mug")
    torch.testing.assert_close(own.vectors(["café mug", "CAT", "bus"]), detector.vectors(["cup", "dog", "bus"]))
    for options, message in (
        ({"vectors": tmp_path / "v.npy"}, "2 rows; give their names"),
        ({"vectors": tmp_path / "v.npy", "names": ["a"]}, "2 rows, and there are 1 names"),
        ({"vectors": tmp_path / "n.txt"}, "n.txt is not a table"),
        ({"vectors": {"a": np.ones(768)}}, r"\[1, 768\]"),
        ({"vectors": {"a": np.zeros(512)}}, "of a is zero"),
    ):
        with pytest.raises(ValueError, match=message):
            light(**options)


def test_real_vectors_match_across_vocabularies(data):
    texts = data / "clip_text"
    lvis = light(vectors=texts / "lvis_v1_clip_a+photo+cname.npy", names=texts / "lvis_names.txt")
    coco = light(vectors=texts / "coco_clip_a+photo+cname.npy")
    names = ["airplane", "cat", "toothbrush"]
    assert len(lvis.classes) == 1203
    torch.testing.assert_close(lvis.vectors(names), coco.vectors(names), atol=1e-3, rtol=0)


def test_other_names_go_through_clip(tmp_path):
    detector = light(clip=tmp_path)
    assert len(detector(photo(), ["cup"]))  # CLIP is not there yet, and not needed.
    with pytest.raises(FileNotFoundError, match="no vector for okapi"):
        detector(photo(), ["cup", "okapi"])
    model, processor = tiny_cliff.clip(tmp_path)
    texts = ["a photo of a okapi", "a photo of a paper lantern"]
    expected = model(**processor(text=texts, images=photo(), padding=True, return_tensors="pt")).text_embeds
    torch.testing.assert_close(detector.vectors(["okapi", "cup", "Paper_lantern"])[[0, 2]], expected)


def test_detect_draws_and_writes_coco_json(tmp_path, folder, detector, capsys):
    photos, out, turned = tmp_path / "in", tmp_path / "out", Image.Exif()
    photos.mkdir()
    turned[0x0112] = 6
    photo().transpose(Image.Transpose.ROTATE_90).save(photos / "a.png", exif=turned)
    (photos / "b.jpg").write_text("no")
    options = ("--model", folder, "--device", "cpu", "--backend", "torch", "--draw-above", 0, "--seed", 4)
    assert run("detect", photos, "--out", out, "--classes", "cup, teddy bear", "cat", *options) == 1
    assert "b.jpg" in capsys.readouterr().err

    found = detector(photo(), ["cup", "teddy bear", "cat"], 4)
    written = pytest.importorskip("pycocotools.coco").COCO(out / "detections.json")
    assert written.imgs[1].pop("source") == str(photos / "a.png")
    assert written.imgs[1] == {"id": 1, "file_name": "a.png", "drawing": "a.png", "width": 160, "height": 120}
    entries = written.imgToAnns[1]
    assert [entry["category_id"] for entry in entries] == [COCO_IDS[name] for name in found.names]
    corners = np.reshape([entry["bbox"] for entry in entries], (-1, 2, 2)).cumsum(1).reshape(-1, 4)
    np.testing.assert_allclose(corners, found.boxes, atol=0.011)
    assert np.array_equal(Image.open(out / "a.png"), found.draw(photo(), 0))
    assert (pixels(found.draw(photo(), 0)) != pixels(photo())).any()
    assert np.array_equal(found.draw(photo(), 1), photo())
    assert run("detect", photos / "a.png", "--out", photos, *options) == 2
    assert "would replace an input" in capsys.readouterr().err


def test_the_export_finds_the_same(tmp_path, folder, detector):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    assert run("export", "--detector", folder, "--out", tmp_path / "onnx") == 0
    exported = Detector.from_pretrained(tmp_path / "onnx", "cpu", "onnx")
    # The second has fewer proposals than the graph has rows.
    for picture, classes in ((photo("coffee", (90, 140)), None), (photo(size=(300, 1)), ["cup"])):
        assert_same(exported(picture, classes, 5), detector(picture, classes, 5), 2e-4)
    assert run("export", "--detector", folder, "--out", tmp_path / "onnx") == 2
    with pytest.raises(ValueError, match="12 proposals built in, not 5"):
        Detector.from_pretrained(tmp_path / "onnx", "cpu", proposals=5)
