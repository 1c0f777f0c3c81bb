import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from cov_engine.tasks import get_task
from cov_engine.tasks.datasets import Dataset, Item
from cov_engine.tasks.metrics import load_lpips
from cov_engine.tasks.task import Pair

from .helpers import photo, pixels

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def grey(values):
    return Image.fromarray(np.asarray(values).astype(np.uint8)).convert("RGB")


def scores(name, answer, pair):
    task = get_task(name)
    return task.summarise([task.score(answer, pair)])


def drawn(tmp_path, name, target, kind=""):
    Image.new("RGB", target.size).save(tmp_path / "source.png")
    target.save(tmp_path / "target.png")
    return get_task(name).load(Item("x", tmp_path / "source.png", tmp_path / "target.png", kind))


def test_foreground_scores_by_counting():
    truth, answer = np.zeros((2, 10, 10))
    truth[:4], answer[3:5] = 255, 99
    found = scores("segmentation", grey(answer), Pair(None, grey(truth)))
    assert found == pytest.approx({"iou": 10 / 50, "pixel_accuracy": 0.6, "foreground_recall": 10 / 40})


def test_psnr_of_a_known_error():
    found = scores("low_light", grey(np.full((9, 9), 110)), Pair(None, grey(np.full((9, 9), 100))))
    assert found["psnr"] == pytest.approx(20 * np.log10(25.5))
    assert scores("colorization", photo(), Pair(None, photo())) == {"psnr": 100, "ssim": 1}


def test_depth_reads_16_bits_and_masks_holes(tmp_path):
    millimetres = np.repeat([[1000, 2000, 4000, 0, 65535]], 5, 0).astype(np.uint16)
    pair = drawn(tmp_path, "depth", Image.fromarray(millimetres))
    assert pixels(pair.target)[0, :, 0].tolist() == [255, 85, 0, 0, 0]
    wrong_in_holes = grey(np.repeat([[130, 50, 10, 255, 255]], 5, 0))  # Also of another scale and shift.
    assert scores("depth", wrong_in_holes, pair) == pytest.approx({"abs_rel": 0, "sq_rel": 0}, abs=1e-9)
    flat, truth = 3 / (1 + 1 / 2 + 1 / 4), np.array([1, 2, 4])
    expected = {"abs_rel": np.mean(abs(flat - truth) / truth), "sq_rel": np.mean((flat - truth) ** 2 / truth)}
    assert scores("depth", grey(255 - pixels(pair.target)), pair) == pytest.approx(expected)


def test_8_bit_depth_is_inverse_depth_and_only_a_disparitys_zero_is_a_hole(tmp_path):
    values = Image.fromarray(np.array([[0, 200, 100]], np.uint8))
    assert pixels(drawn(tmp_path, "depth", values).target)[0, :, 0].tolist() == [0, 255, 128]
    assert pixels(drawn(tmp_path, "depth", values, "disparity").target)[0, :, 0].tolist() == [255, 255, 0]


def test_normals_from_depth_equal_the_renderers(tmp_path):
    from cov_engine.tasks.normal import picture
    from recipes.bundled.scenes import render

    scene = render(np.random.default_rng(0))
    pair = drawn(tmp_path, "normal", Image.fromarray(np.rint(scene.depth * 1000).astype(np.uint16)))
    assert np.median(np.abs(pixels(pair.target) - pixels(picture(scene.normals))).max(2)) <= 1
    facing, up = (Image.new("RGB", (4, 4), colour) for colour in ((128, 128, 255), (128, 255, 128)))
    assert scores("normal", up, Pair(None, facing))["angular_error"] == pytest.approx(90, abs=0.5)


def test_edges_are_dark_on_white_and_scored_within_a_tolerance(tmp_path):
    def lines(*columns):
        image = Image.new("L", (128, 128))
        for x in columns:
            ImageDraw.Draw(image).line([x, 0, x, 127], 255)
        return image

    pair = drawn(tmp_path, "edge", lines(30, 90), "boundaries")
    assert pixels(pair.target)[64, [30, 60], 0].tolist() == [0, 255]
    for columns, expected in (((31, 89), 1), ((30,), 2 / 3), ((30, 60, 90, 120), 2 / 3), ((40,), 0)):
        answer = drawn(tmp_path, "edge", lines(*columns)).target  # A teacher's white on black is turned over.
        assert scores("edge", answer, pair)["f_measure"] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_class_ids_are_foreground(tmp_path, kind):
    pair = drawn(tmp_path, "segmentation", Image.fromarray(np.array([[0, 1, 2, 255]], kind)))
    assert pixels(pair.target).max(2).tolist() == [[0, 255, 255, 255]]


def test_coco_masks_equal_pycocotools_and_skeletons_cover_their_joints(data):
    path = data / "coco" / "annotations" / "instances_val2017.json"
    coco, items = COCO(path), Dataset.find("segmentation", path).items
    for item in items[:5] + [item for item in items if any(each["iscrowd"] for each in item.annotations)][:2]:
        union = np.any([coco.annToMask(each) for each in item.annotations], 0)
        assert np.array_equal(pixels(get_task("segmentation").load(item).target).max(2) == 255, union)
    for item in Dataset.find("pose", path.with_name("person_keypoints_val2017.json")).items[:20]:
        target = pixels(get_task("pose").load(item).target).max(2)
        joints = np.reshape([each["keypoints"] for each in item.annotations if each["num_keypoints"] == 17], (-1, 3))
        assert target[joints[:, 1].astype(int), joints[:, 0].astype(int)].all()
        assert (target > 0).mean() < 0.6


@pytest.mark.parametrize(
    ("task", "folder", "split", "count"),
    [
        ("low_light", "lol/our485", None, 243),
        ("edge", "bsds500", "val", 100),
        ("colorization", "bsds500", "train", 200),
        ("depth", "depth/nyu", None, 8),
        ("depth", "depth/middlebury", None, 30),
        ("normal", "depth/7scenes", None, 25),
    ],
)
def test_real_layouts(data, task, folder, split, count):
    items = Dataset.find(task, data / folder, split=split).items
    pair = get_task(task).load(items[0])
    assert (len(items), pair.source.size) == (count, pair.target.size)


def test_folders_match_by_name_and_list_what_does_not(tmp_path):
    for name in (
        "a/One.JPG",
        "b/one.png",
        "a/two.png",
        "b/three.png",
        "a/four.png",
        "a/four.jpg",
        "b/four.png",
        "a/.x.png",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    dataset = Dataset.find("edge", tmp_path / "a", tmp_path / "b")
    assert [(item.source.name, item.target.name) for item in dataset.items] == [("One.JPG", "one.png")]
    assert sorted(cause.split()[1] for cause in dataset.skipped.values()) == ["files"] * 3 + ["source", "target"]
    with pytest.raises(ValueError, match="none of the layouts"):
        Dataset.find("edge", tmp_path)
    (tmp_path / "x.json").write_text(json.dumps({"images": []}))
    with pytest.raises(ValueError, match="lacks 'annotations'"):
        Dataset.find("pose", tmp_path / "x.json", tmp_path)


def test_lpips_is_used_where_alexnets_weights_are(tmp_path, monkeypatch):
    from torchvision.models import AlexNet_Weights, alexnet

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert load_lpips(download=False) is None
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    stand_in = {name: tensor.half() for name, tensor in alexnet().state_dict().items()}
    torch.save(stand_in, tmp_path / "hub" / "checkpoints" / AlexNet_Weights.DEFAULT.url.rpartition("/")[2])
    lpips = load_lpips(download=False)
    assert lpips(photo(), photo()) == 0 < lpips(photo(), photo("coffee"))
