"""CLIFF's losses, its training and its scores."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.models import resnet18, resnet50
from torchvision.ops import box_iou

from cov_engine.cliff import crops, objective
from cov_engine.cliff.checkpoint import load_imagenet, load_model, save_model
from cov_engine.cliff.classes import COCO, COCO_IDS
from cov_engine.cliff.classifier import Classifier
from cov_engine.cliff.clip import Clip
from cov_engine.cliff.data import Box, Photo, read_coco
from cov_engine.cliff.losses import Latents, box_loss, rpn_loss, sample_regions
from cov_engine.cliff.model import Cliff
from cov_engine.cliff.objective import DetectionLoss, Example
from cov_engine.cliff.plain import HEAD, PlainCliff
from cov_engine.cliff.recipe import DetectorRecipe
from cov_engine.cliff.settings import Settings

from . import tiny_cliff
from .helpers import photo, relative_error
from .test_cli import run
from .test_cliff import SCHEDULE
from .tiny_cliff import cliff


def write_coco(path, boxes):
    """`boxes` are (photo, name, bbox)."""
    numbers = sorted({number for number, *_ in boxes})
    content = {
        "images": [{"id": number, "file_name": f"{number}.png", "width": 160, "height": 120} for number in numbers],
        "categories": [{"id": number, "name": name} for name, number in COCO_IDS.items()],
        "annotations": [{"image_id": n, "category_id": COCO_IDS[name], "bbox": bbox} for n, name, bbox in boxes],
    }
    path.write_text(json.dumps(content))
    return path


@pytest.fixture
def coco(tmp_path):
    for number, name in enumerate(("chelsea", "coffee", "astronaut")):
        photo(name).save(tmp_path / f"{number}.png")
    boxes = [(0, "cat", [5, 5, 140, 110]), (1, "spoon", [85, 20, 30, 80]), (1, "cup", [45, 5, 70, 85])]
    return write_coco(tmp_path / "boxes.json", [*boxes, (2, "person", [5, 5, 110, 900])])


def test_imagenet_weights_give_torchvisions_features(tmp_path):
    source = resnet50().eval().requires_grad_(False)
    for name, tensor in source.state_dict().items():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.rand_like(tensor) - 0.7 * name.endswith("bn3.weight")
    torch.save(source.state_dict(), tmp_path / "resnet.pth")
    model, picture = Cliff(Settings(late_stride=True)), torch.tensor(np.array(photo(size=(70, 50))))
    load_imagenet(model, tmp_path / "resnet.pth")
    x = (picture / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    expected = torch.nn.Sequential(*list(source.children())[:7])(x.permute(2, 0, 1)[None])
    assert relative_error(model.backbone(picture).detach(), expected) < 1e-5
    assert torch.equal(model.roi_heads.res5[2].conv3.norm.running_var, source.layer4[2].bn3.running_var)


def test_the_box_losses():
    truth = torch.tensor([[0.0, 0, 10, 10], [100, 100, 110, 110]])
    # IoU 0.8 with the first; 0.5, so ignored; 0.25 with the second, but its best; nothing.
    anchors = torch.tensor([[0.0, 0, 10, 8], [0, 0, 10, 20], [100, 100, 120, 120], [50, 50, 60, 60]])
    found = rpn_loss(anchors, torch.tensor([1.0, 2, 3, 4]), torch.zeros(4, 4), truth)
    objectness = sum(math.log1p(math.exp(logit)) for logit in (-1, -3, 4))
    assert float(found) == pytest.approx((objectness + 1 / 8 + math.log(10 / 8) + 0.5 + 2 * math.log(2)) / 256)

    found = box_loss(torch.ones(4, 4), anchors, truth[:1])
    assert float(found) == pytest.approx((2 + abs(1 - 10 / 8) + abs(1 - 5 * math.log(10 / 8))) / 4)
    rows, shown = sample_regions(anchors.repeat(20, 1), truth, 16)
    overlaps = box_iou(anchors[rows % 4], truth)
    assert (len(rows), len(shown)) == (16, 4)
    assert (overlaps[range(4), shown] >= 0.5).all() and (overlaps[4:] < 0.5).all()


def test_the_diffusion_losses_equal_their_definitions():
    head, features, crop_vectors = cliff().head, torch.rand(6, 2048), torch.randn(6, 512) / 22
    labels, counted = torch.tensor([3, 70]), (torch.rand(80) < 0.6).float()
    latents = Latents(head, features, head.ddpm_module.time_terms())
    torch.manual_seed(5)
    found = torch.stack([*latents.text(labels, counted), latents.image(crop_vectors), latents.kl()])

    plain = PlainCliff({name: each.double() for name, each in cliff().state_dict().items() if name.startswith(HEAD)})
    objects = plain.linear(f"{HEAD}.linear", features.double())
    mean, log_variance = (plain.linear(f"{HEAD}.vae_hidden_layer.{name}", objects) for name in ("h2mu", "h2logvar"))
    normal, texts = torch.distributions.Normal(mean, log_variance.exp().sqrt()), plain.weights[f"{HEAD}.zs_weight"]
    torch.manual_seed(5)
    z, draws = mean + normal.scale * torch.randn(6, 512), iter(torch.randn(11, 6, 512).double())
    condition = plain.linear(f"{HEAD}.proj", plain.sample(z, objects, 7, draws)).sigmoid() * objects
    logits = 50 * functional.normalize(plain.sample(z, condition, 0, draws)) @ texts[:, :80]
    signs = torch.ones(6, 80).index_put_((torch.arange(2), labels), torch.tensor(-1.0))
    discriminative = (functional.softplus(signs * logits) * counted).sum() / 6
    z, t = mean + normal.scale * torch.randn(6, 512), torch.randint(10, (6,))
    kept, clean = torch.tensor(SCHEDULE)[t, 1:2], torch.cat([texts.T[labels], torch.zeros(4, 512)])
    generative = (plain.denoiser(kept.sqrt() * clean + (1 - kept).sqrt() * z, t, condition) - z).abs().mean()
    z, draws = mean + normal.scale * torch.randn(6, 512), iter(torch.randn(11, 6, 512).double())
    image = (functional.normalize(plain.sample(z, objects, 7, draws)) - crop_vectors).abs().mean()
    kl = torch.distributions.kl_divergence(normal, torch.distributions.Normal(0, 1)).sum(1).mean()
    np.testing.assert_allclose(found, torch.stack([discriminative, generative, image, kl]), rtol=2e-5)


def test_the_terms_have_the_supplements_weights_and_follow_a_flip(coco, tmp_path, monkeypatch):
    photo("coffee").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirror.png")

    def example(name, corners, pseudo=False):
        boxes = torch.tensor([corners]).float()
        return Example(Photo(0, tmp_path / name, (160, 120), ()), boxes, torch.tensor([4]), pseudo, boxes, vector)

    def seeded(function, *arguments):
        torch.manual_seed(0)
        return function(*arguments)

    vector, box = torch.randn(1, 512), [40, 0, 80, 90]
    examples = [example("1.png", box), example("mirror.png", [80, 0, 120, 90]), example("1.png", box, True)]
    loss = DetectionLoss(cliff(), examples, torch.ones(80), DetectorRecipe(regions=4, proposals=5, short_side=120))
    t = seeded(loss.terms, 0, 120, False)
    torch.testing.assert_close(seeded(loss.terms, 1, 120, True), t)
    expected = t["rpn"] + t["box"] + 2 * t["kl"] + 15 * t["image"] + t["discriminative"] + t["generative"]
    torch.testing.assert_close(seeded(loss, *torch.tensor([[0], [120], [0], [3]])), 3 * expected)
    for parts in (["rpn"], ["head"], ["res5"]):  # Frozen parts are computed ahead or not at all, with the same result.
        frozen = DetectionLoss(cliff(), examples, torch.ones(80), replace(loss.recipe, parts=parts, augment=False))
        expected = {"rpn": t["rpn"]} if parts == ["rpn"] else None
        with monkeypatch.context() as patch:
            if not expected:
                patch.setattr(objective, "rpn_loss", lambda *_: None)  # It would draw random numbers.
                expected = {name: term for name, term in seeded(loss.terms, 0, 120, False).items() if name != "rpn"}
        torch.testing.assert_close(seeded(frozen.terms, 0, 120, False), expected, rtol=1e-4, atol=0)
    t = seeded(loss.terms, 2, 60, False)
    torch.testing.assert_close(seeded(loss, *torch.tensor([[2], [60], [0], [1]])), 0.1 * t["pseudo"] + 15 * t["image"])


def test_crop_vectors_are_clips_and_are_computed_once(coco, tmp_path, monkeypatch):
    model, processor = tiny_cliff.clip(tmp_path / "clip")
    photos, clip = read_coco(coco, tmp_path).photos, Clip(tmp_path / "clip", torch.device("cpu"))
    found = crops.crop_vectors(photos, clip, tmp_path / "cache")
    cut = [photo("coffee").crop(corners) for corners in ((85, 20, 115, 100), (45, 5, 115, 90))]
    expected = model(**processor(text="a", images=cut, return_tensors="pt")).image_embeds
    torch.testing.assert_close(found[1].float(), expected, atol=2e-4, rtol=0)
    monkeypatch.setattr(clip, "images", None)
    torch.testing.assert_close(crops.crop_vectors(photos, clip, tmp_path / "cache"), found)
    with pytest.raises(TypeError, match="not callable"):  # Other boxes are another file.
        crops.crop_vectors(photos[1:], clip, tmp_path / "cache")


def test_training_resumes_exactly_and_withholds_novel_boxes(coco, tmp_path, monkeypatch, capsys):
    pytest.importorskip("pycocotools")
    tiny_cliff.clip(tmp_path / "clip")
    save_model(cliff(), tmp_path / "start")
    pseudo = write_coco(tmp_path / "pseudo.json", [(0, "cat", [9, 9, 130, 100])])
    command = ["train", coco, tmp_path, "--task", "detect", "--model", tmp_path / "start", "--pseudo-boxes", pseudo]
    command += ["--clip", tmp_path / "clip", "--steps", 2, "--save-every", 1, "--batch-size", 1, "--pseudo-batch", 1]
    command += ["--short-side", 64, "--regions", 4, "--proposals", 6, "--no-bf16", "--out"]
    assert run(*command, tmp_path / "whole") == 0

    def killed(self, rng, step, draw=DetectionLoss.draw_batch):
        if step:
            raise KeyboardInterrupt
        return draw(self, rng, step)

    with monkeypatch.context() as patch:
        patch.setattr(DetectionLoss, "draw_batch", killed)
        assert run(*command, tmp_path / "broken") == 130
    assert run(*command, tmp_path / "broken", "--kl-weight", 1) == 2
    assert "unfinished run with kl_weight 2.0" in capsys.readouterr().err
    assert run(*command, tmp_path / "broken") == 0
    whole, resumed = load_model(tmp_path / "whole"), load_model(tmp_path / "broken")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=1e-6 * torch.cuda.is_available())
    assert {COCO[label] for label in whole.box_counts.nonzero()} == {"spoon", "person"}
    still = {name for name, each in whole.named_parameters() if torch.equal(each, cliff().get_parameter(name))}
    frozen = ("backbone.stem", "backbone.res2", "timembedding.0", "ddpm_module.out")
    assert still == {name for name, _ in whole.named_parameters() if any(part in name for part in frozen)}

    capsys.readouterr()
    options = ("--task", "detect", "--model", tmp_path / "whole", "--backend", "torch", "--out", tmp_path / "scores")
    assert run("eval", coco, tmp_path, *options, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["count"], list(report["scores"])) == (3, ["novel", "base", "all", "every class"])
    assert len(json.loads((tmp_path / "scores" / "results.json").read_text())) == 300


def test_ap50_by_group():
    score = pytest.importorskip("cov_engine.cliff.evaluation").score
    here, there = (0, 0, 10, 10), (50, 50, 60, 60)
    shown = [(Box(here, "cat"), Box(there, "car"), Box(here, "car", crowd=True)), (Box(here, "hot dog"),)]
    photos = [Photo(number, None, (99, 99), boxes) for number, boxes in enumerate(shown)]
    results = [
        {"image_id": number, "category_id": COCO_IDS[name], "bbox": bbox, "score": 1 - rank / 10}
        for rank, (number, name, bbox) in enumerate(
            [
                (1, "car", [0, 0, 9, 9]),  # Wrong, on a photo that the benchmark leaves out.
                (0, "car", [0, 0, 9, 9]),  # In the crowd, so not counted.
                (0, "car", [50, 50, 10, 6]),
                (0, "cat", [0, 0, 10, 4]),  # IoU 0.4.
                (0, "cat", [0, 0, 10, 10]),
            ]
        )
    ]
    scores, by_class = score(photos, COCO_IDS, results)
    assert scores == pytest.approx({"novel": 50, "base": 100, "all": 75, "every class": 100 / 3})
    assert by_class == pytest.approx({"car": 50, "cat": 50, "hot dog": 0})
    assert score(photos[1:], {"hot dog": "x"}, [])[0] == {"all": 0}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"bbox"', '"box"', "lacks 'bbox'"),
        ("140, 110", "140", r"bbox \[5, 5, 140\]"),
        ("140, 110", "-140, 110", r"bbox \[5, 5, -140"),
        ('"category_id": 17', '"category_id": 12', "category_id 12"),
        ('"image_id": 2', '"image_id": 7', "image_id 7"),
    ],
)
def test_bad_annotations_are_named(coco, old, new, message):
    coco.write_text(coco.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_coco(coco, coco.parent)


def test_an_option_of_another_task_is_refused(coco, capsys):
    assert run("train", coco, "--task", "detect", "--rank", 4, "--out", coco.parent / "out") == 2
    assert "--rank does not apply to --task detect" in capsys.readouterr().err


def test_the_classifier_learns_colours(tmp_path, capsys):
    rng, colours = np.random.default_rng(0), {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}

    def pictures(name, count):
        return (rng.integers(0, 55, (count, 32, 32, 3)) + colours[name]).astype(np.uint8)

    images = np.concatenate([pictures(name, 8) for name in colours])
    np.savez(tmp_path / "train.npz", images=images, labels=np.repeat(range(3), 8), classes=list(colours))
    for name in ("blue", "red"):  # Fewer classes, in another order.
        (tmp_path / "test" / name).mkdir(parents=True)
        Image.fromarray(pictures(name, 1)[0]).save(tmp_path / "test" / name / "a.png")
    torch.save(resnet18().state_dict(), tmp_path / "resnet.pth")
    np.save(tmp_path / "v.npy", rng.normal(2, 1, (80, 512)))
    options = ["--backbone", tmp_path / "resnet.pth", "--vectors", tmp_path / "v.npy", "--classes", "cup,cat,dog"]
    options += ["--steps", 30, "--batch-size", 24, "--short-side", 32, "--no-bf16", "--out", tmp_path / "model"]
    assert run("train", tmp_path / "train.npz", "--task", "classify", *options) == 0
    capsys.readouterr()
    assert run("eval", tmp_path / "test", "--task", "classify", "--model", tmp_path / "model", "--json") == 0
    assert json.loads(capsys.readouterr().out)["scores"] == {"all": 100}
    classifier = Classifier.from_pretrained(tmp_path / "model")
    for samples in (0, 8):
        assert classifier([pictures(name, 1)[0] for name in colours], samples=samples).tolist() == [0, 1, 2]
