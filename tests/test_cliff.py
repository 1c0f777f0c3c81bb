"""The detector's arithmetic against the released model's, written plainly and run in float64."""

import numpy as np
import pytest
import torch
from cov_kernels import survey
from torchvision.ops import box_iou, roi_align

from cov_engine import Detector
from cov_engine.cliff.boxes import best_detections, decode, encode
from cov_engine.cliff.head import DRAWS
from cov_engine.cliff.plain import PlainCliff
from cov_engine.cliff.pooling import Taps
from cov_engine.cliff.schedule import levels
from cov_engine.devices import running_on

from .helpers import photo, relative_error
from .tiny_cliff import cliff

# beta, alpha bar, and A, B, P, Q, S of x0 = clamp(A x - B prediction), next = P x0 + Q x + S noise.
SCHEDULE = [
    (0.027907, 0.9720927, 1.014253, 0.169436, 1.000000, 0.000000, 0),
    (0.075494, 0.8987059, 1.054851, 0.335725, 0.734819, 0.264904, 0.144219),
    (0.124396, 0.7869105, 1.127294, 0.520377, 0.553418, 0.444811, 0.243172),
    (0.177190, 0.6474782, 1.242760, 0.737871, 0.445877, 0.548310, 0.327271),
    (0.237282, 0.4938436, 1.423001, 1.012390, 0.377217, 0.608252, 0.406521),
    (0.309883, 0.3408096, 1.712948, 1.390751, 0.330356, 0.637874, 0.487794),
    (0.404003, 0.2031215, 2.218820, 1.980697, 0.295971, 0.638617, 0.578098),
    (0.536998, 0.09404561, 3.260849, 3.103730, 0.267143, 0.598518, 0.687273),
    (0.743829, 0.02409172, 6.442673, 6.364592, 0.233740, 0.469853, 0.830970),
    (0.999000, 2.409172e-05, 203.735195, 203.732741, 0.155064, 0.030862, 0.987399),
]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def native(*values):
    built = survey(torch.device("cpu"))["cpu"]
    return pytest.param("cpu", "cpu", *values, marks=pytest.mark.skipif(not built.works, reason=built.reason))


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=NEEDS_GPU)


@pytest.fixture(scope="module")
def plain():
    return PlainCliff({name: tensor.double() for name, tensor in cliff().state_dict().items()}, 12)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_the_schedule():
    found = [(each.beta, each.alpha_bar, each.to_clean[0], -each.to_clean[1], *each.to_next) for each in levels()]
    np.testing.assert_allclose(found, SCHEDULE, rtol=0, atol=6e-7)


def test_the_released_keys_and_sizes():
    model = cliff()
    assert sum(parameter.numel() for parameter in model.parameters()) == 48_474_383
    assert sum(parameter.numel() for parameter in model.head.parameters()) == 11_299_840
    # The plain transcription spells out every key that inference reads; these are the others.
    read = set()

    class Watched(dict):
        def __getitem__(self, name):
            read.add(name)
            return super().__getitem__(name)

        def get(self, name):
            return self[name] if name in self else None  # noqa: SIM401

    PlainCliff(Watched(model.state_dict()), 2)(torch.tensor(np.array(photo(size=(40, 40)))), torch.randn(DRAWS, 2, 512))
    unread = {name.removeprefix("roi_heads.box_predictor.") for name in set(model.state_dict()) - read}
    layers = ("ddpm_module.out.0", "ddpm_module.out.2", "vae_hidden_layer.h2logvar")
    assert unread == {"freq_weight", *(f"cls_score.{layer}.{part}" for layer in layers for part in ("weight", "bias"))}


def test_the_time_table_interleaves_sines_and_cosines():
    table = cliff().head.ddpm_module.time_embedding["timembedding"][0].weight
    angles = np.arange(10)[:, None] * 10000 ** (-2 * np.arange(256) / 512)
    np.testing.assert_allclose([table[:, 0::2], table[:, 1::2]], [np.sin(angles), np.cos(angles)], atol=2e-6)


@pytest.mark.parametrize("size", [(800, 1333), (448, 224), (17, 5)])
def test_pooling_is_roi_aligns_even_bins(size):
    height, width = (-(-side // 16) for side in size)
    features = torch.randn(1, 3, height, width, dtype=torch.float64)
    corners = torch.rand(200, 2, 2, dtype=torch.float64).sort(1).values * torch.tensor(size[::-1])
    edges = [[0, 0, size[1], size[0]], [0, 0, 0.01, 0.01], [size[1] - 1, size[0] - 1, size[1], size[0]]]
    boxes = torch.cat([corners.flatten(1), torch.tensor(edges)])
    expected = roi_align(features, [boxes], 14, 1 / 16, 0, aligned=True)[..., ::2, ::2]
    assert relative_error(Taps.of(boxes, height, width).pool(features), expected) < 1e-12


def test_encoding_undoes_decoding():
    boxes, deltas = torch.rand(50, 2, 2).cumsum(1).flatten(1).double() * 99, torch.randn(50, 4).double()
    assert relative_error(encode(boxes, decode(boxes, deltas, (10, 5)), (10, 5)), deltas) < 1e-12


@pytest.mark.parametrize(("classes", "spread", "most"), [(30, 300, 20), (30, 3, 20), (2, 3, 100)])
def test_the_shortlist_gives_what_suppressing_everything_does(classes, spread, most):
    boxes = torch.rand(150, 4) * spread + torch.tensor([0, 0, 300, 300])
    logits = torch.randn(150, classes) + 3 * torch.randn(classes)
    overlaps, expected = (box_iou(boxes, boxes) > 0.5).tolist(), []
    for place in logits.flatten().argsort(descending=True).tolist():
        row, label = divmod(place, classes)
        if len(expected) < most and not any(label == kind and overlaps[row][other] for other, kind in expected):
            expected.append([row, label])
    assert torch.stack(best_detections(boxes, logits, most), 1).tolist() == expected


@pytest.mark.parametrize(
    ("device", "backend", "precision", "bound"),
    [
        native("fp32", 3e-5),
        ("cpu", "torch", "fp32", 3e-5),
        native("bf16", 3e-2),
        on_gpu("triton", "fp32", 3e-5),
        on_gpu("triton", "fp16", 4e-3),
        on_gpu("triton", "bf16", 3e-2),
    ],
)
def test_each_stage_equals_the_plain_one(plain, device, backend, precision, bound):
    engine = Detector(cliff(), device, backend, precision).engine
    pixels, noise = torch.tensor(np.array(photo(size=(250, 90)))), torch.randn(DRAWS, 20, 512)
    features = plain.features(pixels)
    proposals = plain.proposals(features, 90, 250)
    regions = plain.regions(features, proposals)
    with running_on(engine.device):
        found = engine.features(pixels.to(device))
        assert relative_error(found, features) < bound
        if precision == "fp32":  # In 16 bits, near ties among random scores fall otherwise.
            assert relative_error(engine.proposals(found, (90, 250), 12), proposals) < bound
        found = engine.regions(found, proposals.float().to(device))
        assert relative_error(found, regions) < bound
        for draws in (noise, -noise, noise):  # On a GPU: a direct run, then replays.
            logits = engine.head(found, cliff().head.vectors.to(device), draws.to(device))
            # The first step multiplies errors by 204 where it does not clip.
            assert relative_error(logits, plain.head(regions, draws[:, :12].double())) < min(20 * bound, 0.1)


@pytest.mark.parametrize(("device", "backend"), [native(), on_gpu("triton")])
def test_detections_equal_the_plain_ones(plain, device, backend):
    picture = photo(size=(201, 128))
    found = Detector(cliff(), device, backend)(picture, seed=3)
    noise = torch.randn(DRAWS, 12, 512, generator=torch.Generator(device).manual_seed(3), device=device)
    boxes, scores, labels = plain(torch.tensor(np.array(picture.resize((151, 96), 2))), noise.cpu().double())
    assert len(found) == 100
    assert found.labels.tolist() == labels.tolist()
    np.testing.assert_allclose(found.scores, scores, atol=2e-4)
    np.testing.assert_allclose(found.boxes, boxes.numpy() * ([201 / 151, 128 / 96] * 2), atol=2e-3)
