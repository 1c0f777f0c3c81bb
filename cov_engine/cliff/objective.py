"""The detector's whole loss, as a module for `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from ..training.loop import epoch_rows
from .data import Photo
from .detector import resized
from .engine import CPU_CHUNK
from .losses import Latents, box_loss, rpn_loss, sample_regions
from .model import Cliff, Size, propose
from .recipe import DetectorRecipe

KEPT_VIEWS = 256  # Photos whose features are kept while the backbone is frozen: a few MB each.


@dataclass(frozen=True)
class Example:
    photo: Photo
    boxes: Tensor
    labels: Tensor
    pseudo: bool  # Its boxes are a model's guesses: they teach names, and neither places nor background.
    crop_boxes: Tensor
    crop_vectors: Tensor  # CLIP's, of those boxes.


@dataclass
class _View:
    """An example at one size, with all that the frozen parts make of it."""

    features: Tensor
    size: Size
    boxes: Tensor
    crop_boxes: Tensor
    candidates: Tensor  # With a frozen RPN, its proposals come before the boxes.
    regions: Tensor | None = None  # With res5 frozen too, the features of the candidates and then of the crops.


class DetectionLoss(nn.Module):
    """A batch's rows are photos, each at its own size, so nothing is padded."""

    def __init__(self, model: Cliff, examples: Sequence[Example], counted: Tensor, recipe: DetectorRecipe) -> None:
        """`counted` is 1 for each class whose human boxes are given, and 0 for one that may hide in the background."""
        super().__init__()
        self.model, self.examples, self.recipe = model, examples, recipe
        self.counted: Tensor
        self.register_buffer("counted", counted, persistent=False)
        pseudo = np.array([example.pseudo for example in examples])
        kinds = ((np.flatnonzero(~pseudo), recipe.batch_size), (np.flatnonzero(pseudo), recipe.pseudo_batch))
        self._kinds = [(places, count) for places, count in kinds if len(places)]
        self._view = lru_cache(0 if "backbone" in recipe.parts or recipe.augment else KEPT_VIEWS)(self._look)

    def draw_batch(self, rng: np.random.Generator, step: int) -> list[Tensor]:
        """For each photo: its place, short side, flip and weight. Human and pseudo-boxes count half each."""
        recipe, rows = self.recipe, []
        for places, count in self._kinds:
            weight = sum(each for _, each in self._kinds) / count / len(self._kinds)
            for place in places[epoch_rows(len(places), count, recipe.seed, step)]:
                scale = 0.5 if self.examples[place].pseudo else rng.integers(4, 41) / 25 if recipe.augment else 1
                flip = recipe.augment and rng.random() < 0.5
                rows.append((int(place), max(32, round(recipe.short_side * scale)), flip, weight))
        return [torch.tensor(column) for column in zip(*rows, strict=True)]

    def forward(self, places: Tensor, sides: Tensor, flips: Tensor, weights: Tensor) -> Tensor:
        recipe = self.recipe
        scales = {"kl": recipe.kl_weight, "image": recipe.image_weight, "pseudo": recipe.pseudo_weight}
        scales |= dict.fromkeys(("discriminative", "generative"), recipe.text_weight)
        losses = []
        for row in zip(places.tolist(), sides.tolist(), flips.tolist(), strict=True):
            losses.append(torch.stack([scales.get(name, 1) * term for name, term in self.terms(*row).items()]).sum())
        return (torch.stack(losses) * weights).mean()

    def terms(self, place: int, side: int, flip: bool) -> dict[str, Tensor]:
        """The unweighted terms of one photo's loss."""
        model, example, parts = self.model, self.examples[place], set(self.recipe.parts)
        predictor, labels, terms = model.roi_heads.box_predictor, example.labels.to(self.counted.device), {}
        view = self._view(place, side, flip)
        if example.pseudo:
            # Processes exchange gradients only when every parameter has one.
            idle = (*model.proposal_generator.parameters(), *predictor.bbox_pred.parameters())
            terms["idle"] = 0 * torch.stack([parameter.sum() for parameter in idle]).sum()
            proposals, rows = view.boxes, torch.arange(len(labels), device=labels.device)
        else:
            if parts & {"backbone", "rpn"}:
                anchors, objectness, deltas = model.proposal_generator(view.features)
                terms["rpn"] = rpn_loss(anchors, objectness, deltas, view.boxes)
                if parts == {"rpn"}:
                    return terms
                proposals = self._candidates(view, anchors, objectness, deltas)
            else:
                proposals = view.candidates
            rows, shown = sample_regions(proposals, view.boxes, self.recipe.regions)

        if view.regions is None:
            pooled = model.roi_heads(view.features, torch.cat([proposals[rows], view.crop_boxes]))
            pooled, cropped = pooled.tensor_split([len(rows)])
        else:
            pooled, cropped = view.regions[rows], view.regions[len(proposals) :]
        times = model.head.ddpm_module.time_terms()
        latents = Latents(model.head, pooled, times)
        if example.pseudo:
            terms["pseudo"] = latents.text(labels)[0]
        else:
            terms["box"] = box_loss(predictor.bbox_pred(pooled), proposals[rows], view.boxes[shown])
            terms["discriminative"], terms["generative"] = latents.text(labels[shown], self.counted)
            terms["kl"] = latents.kl()
        if len(cropped):
            terms["image"] = Latents(model.head, cropped, times).image(example.crop_vectors.to(labels.device))
        return terms

    def _candidates(self, view: _View, anchors: Tensor, objectness: Tensor, deltas: Tensor) -> Tensor:
        """The RPN's proposals, and the true boxes."""
        most = self.recipe.proposals
        return torch.cat(
            [propose(anchors, objectness.detach(), deltas.detach(), view.size, 2 * most, 12 * most), view.boxes]
        )

    def _look(self, place: int, side: int, flip: bool) -> _View:
        model, example, parts, device = self.model, self.examples[place], set(self.recipe.parts), self.counted.device
        # The long side's limit grows with the largest short side, as in the released code: 1888 for 800.
        longest = round(self.recipe.short_side * 2.36) if self.recipe.augment else round(side * 1333 / 800)
        pixels = resized(example.photo.load(), side, longest).to(device)
        size = (pixels.shape[0], pixels.shape[1])
        boxes, crops = (
            _placed(each, example.photo, size, flip).to(device) for each in (example.boxes, example.crop_boxes)
        )
        view = _View(model.backbone(pixels.flip(1) if flip else pixels), size, boxes, crops, boxes)
        if not (example.pseudo or parts & {"backbone", "rpn"}):
            view.candidates = self._candidates(view, *model.proposal_generator(view.features))
        if parts == {"head"} and not self.recipe.augment:
            view.regions = model.roi_heads(view.features, torch.cat([view.candidates, crops]), CPU_CHUNK)
        return view


def _placed(boxes: Tensor, photo: Photo, size: Size, flip: bool) -> Tensor:
    """Boxes of a photo, in the pixels of its resized and perhaps mirrored copy."""
    x0, y0, x1, y1 = (boxes / torch.tensor(photo.size * 2)).unbind(1)
    return torch.stack([1 - x1, y0, 1 - x0, y1] if flip else [x0, y0, x1, y1], 1) * torch.tensor(size[::-1] * 2)
