"""CLIFF as a torch module, under the released checkpoint's key names."""

import torch
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image, nms

from .boxes import REGION_WEIGHTS, STRIDE, cell_anchors, decode, has_area
from .head import DiffusionHead
from .pooling import Taps
from .resnet import Backbone, Conv, Res5
from .settings import Settings

Size = tuple[int, int]  # Height, width.


class ProposalGenerator(nn.Module):
    cell: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("cell", cell_anchors(), persistent=False)
        self.rpn_head = nn.ModuleDict(
            {
                "conv": Conv(1024, 1024, 3, norm=False),
                "objectness_logits": Conv(1024, len(self.cell), relu=False, norm=False),
                "anchor_deltas": Conv(1024, 4 * len(self.cell), relu=False, norm=False),
            }
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Every anchor, its objectness and its deltas."""
        hidden = self.rpn_head["conv"](features)
        objectness, deltas = (
            self.rpn_head[name](hidden).permute(0, 2, 3, 1).to(self.cell.dtype)
            for name in ("objectness_logits", "anchor_deltas")
        )
        ys, xs = torch.meshgrid([torch.arange(side, device=hidden.device) for side in hidden.shape[2:]], indexing="ij")
        anchors = STRIDE * torch.stack([xs, ys, xs, ys], 2)[:, :, None] + self.cell
        return anchors.reshape(-1, 4), objectness.flatten(), deltas.reshape(-1, 4)


def propose(anchors: Tensor, objectness: Tensor, deltas: Tensor, size: Size, most: int, before: int = 6000) -> Tensor:
    """The best `most` boxes that survive NMS, among the best `before`."""
    scores, best = objectness.topk(torch.sym_min(before, objectness.shape[0]))
    boxes = clip_boxes_to_image(decode(anchors[best], deltas[best]), size)
    kept = has_area(boxes).nonzero()[:, 0]
    boxes, scores = boxes[kept], scores[kept]
    return boxes[nms(boxes, scores, 0.7)[:most]]


class BoxPredictor(nn.Module):
    freq_weight: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("freq_weight", torch.zeros(classes))
        last = nn.Linear(2048, 4)
        nn.init.normal_(last.weight, std=0.001)
        nn.init.zeros_(last.bias)
        self.bbox_pred = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(True), last)
        self.cls_score = DiffusionHead(classes)

    def refine(self, features: Tensor, proposals: Tensor, size: Size) -> Tensor:
        return clip_boxes_to_image(decode(proposals, self.bbox_pred(features), REGION_WEIGHTS), size)


class RoiHeads(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.res5 = Res5()
        self.box_predictor = BoxPredictor(classes)

    def forward(self, features: Tensor, boxes: Tensor, chunk: int | None = None) -> Tensor:
        """[boxes, 2048], `chunk` boxes at a time."""
        maps = self.res5.enter(features)
        taps = (Taps.of(part, *features.shape[2:]) for part in boxes.split(chunk or len(boxes)))
        return torch.cat([self.res5(*map(each.pool, maps)) for each in taps])


class Cliff(nn.Module):
    """The weights and the stages. `Engine` runs them for inference, and `DetectionLoss` for training."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.backbone = Backbone(settings.late_stride)
        self.proposal_generator = ProposalGenerator()
        self.roi_heads = RoiHeads(len(settings.classes))

    @classmethod
    def random(cls, settings: Settings, seed: int = 0) -> "Cliff":
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            model = cls(settings)
            model.head.vectors.copy_(nn.functional.normalize(torch.randn(model.head.vectors.shape), dim=1))
        return model

    @property
    def head(self) -> DiffusionHead:
        return self.roi_heads.box_predictor.cls_score

    @property
    def vectors(self) -> Tensor:
        """A unit row for each of `settings.classes`."""
        return self.head.vectors

    @property
    def box_counts(self) -> Tensor:
        """Zero for each class that was trained without human boxes."""
        return self.roi_heads.box_predictor.freq_weight
