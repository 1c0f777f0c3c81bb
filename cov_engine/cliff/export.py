"""The detector as one ONNX graph: from pixels, class vectors and noise to each proposal's box and logits."""

import copy
import dataclasses
import math
from pathlib import Path

import torch
from cov_kernels import Operators, load_operators
from safetensors.torch import save
from torch import Tensor

from ..devices import running_on
from ..files import replacing, write_versioned
from ..runtimes.export import CPU, Errors, check_export, compare
from ..runtimes.folder import EXPORT_FILE
from ..source import Source
from .boxes import STRIDE
from .checkpoint import SETTINGS
from .detector import resized
from .engine import Engine
from .exported import CLASSES, GRAPH, OUTPUTS, PART, ExportedCliff
from .head import DRAWS, WIDTH, class_logits
from .layers import fold
from .model import Cliff, propose
from .pooling import BINS, even_bins
from .timing import sample_photo


def _pool(features: Tensor, boxes: Tensor) -> Tensor:
    """ONNX's RoiAlign cannot skip bins, so each even bin is given to it as a region of its own."""
    start, size = even_bins(boxes)
    corners = torch.stack([start[:, 0, None].expand(-1, BINS, -1), start[:, 1, :, None].expand(-1, -1, BINS)], 3)
    bins = torch.cat([corners, corners + size.view(-1, 1, 1, 2)], 3).view(-1, 4)
    options = {"spatial_scale": 1 / STRIDE, "sampling_ratio": 0, "coordinate_transformation_mode": "half_pixel"}
    pooled = torch.onnx.ops.symbolic(
        "RoiAlign",
        (features, bins, torch.zeros(len(bins), dtype=torch.int64)),
        options,  # type: ignore[arg-type]
        dtype=features.dtype,
        shape=(len(bins), features.shape[1], 1, 1),
    )
    return pooled.view(len(boxes), BINS, BINS, -1).permute(0, 3, 1, 2)


class _Whole:
    """Shapes are fixed after the RPN: if it proposes too few boxes, fillers follow them."""

    def __init__(self, model: Cliff) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.times = self.model.head.ddpm_module.time_terms()
        fold(self.model)

    def __call__(self, pixels: Tensor, vectors: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model, most, size = self.model, noise.shape[1], (pixels.shape[0], pixels.shape[1])
        features = model.backbone(pixels)
        anchors, objectness, deltas = model.proposal_generator(features)
        proposals = propose(anchors, objectness, deltas, size, most)
        count = torch.full((1,), proposals.shape[0])
        proposals = torch.cat([proposals, torch.tensor([0.0, 0, 1, 1]).repeat(most, 1)])[torch.arange(most)]
        res5 = model.roi_heads.res5
        regions = res5(*res5.enter(_pool(features, proposals)))
        logits = class_logits(model.head(Operators(CPU), self.times, regions, noise), vectors)
        return model.roi_heads.box_predictor.refine(regions, proposals, size), logits, count


def export_detector(model: Cliff, out: Path) -> Errors:
    """`out` appears only once the graph has passed its check. Returns how far its outputs are from the source's."""
    check_export(out, "fp32")
    from ..runtimes.tracing import write_graph

    settings, side = model.settings, torch.export.Dim.DYNAMIC
    noise = torch.randn(DRAWS, settings.proposals, WIDTH, generator=torch.Generator().manual_seed(0))
    inputs = {"pixels": torch.zeros(400, 600, 3), "vectors": torch.zeros(5, WIDTH), "noise": noise}
    with replacing(out.resolve()) as folder:
        folder.mkdir()
        write_graph(_Whole(model), inputs, OUTPUTS, ({0: side, 1: side}, {0: side}, None), folder / f"{GRAPH}.onnx")
        (folder / CLASSES).write_bytes(save({"vectors": model.vectors.contiguous(), "box_counts": model.box_counts}))
        write_versioned(folder / SETTINGS, dataclasses.asdict(settings))
        write_versioned(folder / EXPORT_FILE, {"part": PART, "precision": "fp32"})
        return _check(model, ExportedCliff(Source(folder), "onnx", CPU, None), noise)


def _check(model: Cliff, graph: ExportedCliff, noise: Tensor) -> Errors:
    """At another size than was traced.

    Rounding can swap two proposals, or tip one in NMS. So rows are paired by their boxes and given the same noise, and
    the 2% that pair worst are left out.
    """
    pixels = resized(sample_photo(320), 320, 533)
    with running_on(CPU):
        boxes, logits = Engine(model, load_operators("auto", CPU), torch.float32)(pixels, model.vectors, noise)
        distances = torch.cdist(graph(pixels, model.vectors, noise)[0], boxes, p=1)
        distances.diagonal().sub_(0.01)  # Clipping makes some boxes equal.
        nearest, places = distances.min(1)
        noise[:, : len(places)] = noise[:, places]
        rows = nearest.argsort()[: math.ceil(0.98 * len(places))]
        found_boxes, found_logits = (each[rows] for each in graph(pixels, model.vectors, noise))
    errors = compare("boxes", found_boxes, boxes[places[rows]], "fp32")
    return errors | compare("logits", found_logits, logits[places[rows]], "fp32")
