"""Training the detector on COCO JSON."""

import dataclasses
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState

from ..checks import check_int, summarise
from ..files import PathLike
from ..reading import read_ahead
from ..training.loop import CHECKPOINTS, Plan, claim, finish, fit
from .checkpoint import WEIGHTS, load_imagenet, load_model, save_model
from .classes import BASE
from .clip import Clip
from .crops import crop_boxes, crop_vectors
from .data import Photo, read_coco
from .head import WIDTH
from .model import Cliff
from .objective import DetectionLoss, Example
from .recipe import BACKBONE, PARTS, DetectorRecipe
from .settings import CLIP, Settings
from .vocabulary import Names, Vectors, Vocabulary, read_vectors


@dataclass(frozen=True)
class Inputs:
    """What a run reads. All the JSON files name photos in the one folder."""

    annotations: Path
    photos: Path | None = None
    pseudo_boxes: Path | None = None
    crop_boxes: Path | None = None  # For the image loss. Without them it takes a photo's own boxes.
    limit: int | None = None  # Only the first so many photos of each kind.
    model: PathLike | None = None  # A detector to go on from, in place of `backbone`.
    backbone: PathLike = BACKBONE
    vectors: Vectors | None = None
    names: Names | None = None
    clip: PathLike = CLIP
    cache: Path | None = None  # For CLIP's crop vectors. Without it they go when the run ends.


class _Steps(Plan):
    """Detection's usual schedule: a tenth of the rate after 2/3 of the steps, and a hundredth after 8/9."""

    def rate_factor(self, step: int) -> float:
        cuts = sum(step >= share * self.steps for share in (2 / 3, 8 / 9))
        return min(1, (step + 1) / max(1, self.warmup * self.steps)) * 0.1**cuts


def train_detector(inputs: Inputs, out: Path, recipe: DetectorRecipe, skipped: dict[str, str]) -> list[float]:
    """Write a folder that `Detector` opens, and return each step's loss. The same call resumes a killed run.

    Photos that cannot be read go into `skipped`.
    """
    state = PartialState(cpu=not torch.cuda.is_available())
    if inputs.limit is not None:
        check_int("limit", inputs.limit, 1)
    human = read_coco(inputs.annotations, inputs.photos)
    guessed, for_crops = (path and read_coco(path, human.folder) for path in (inputs.pseudo_boxes, inputs.crop_boxes))
    if recipe.base_only and (absent := set(BASE) - set(human.categories)):
        raise ValueError(f"{inputs.annotations} lacks the base classes {summarise(absent)}; pass --no-base-only")
    given = BASE if recipe.base_only else tuple(human.categories)
    classes = tuple(human.categories | (guessed.categories if guessed else {}))
    clip = Clip(inputs.clip, state.device)
    model = _start(inputs, recipe, classes, clip)

    photos = _usable(human.photos, given, inputs.limit, skipped, inputs.annotations)
    humans = len(photos)
    if guessed:
        photos += _usable(guessed.photos, classes, inputs.limit, skipped, inputs.pseudo_boxes)
    elsewhere = {photo.path: photo.boxes for photo in for_crops.photos} if for_crops else {}
    cropped = [dataclasses.replace(photo, boxes=elsewhere.get(photo.path, photo.boxes)) for photo in photos]
    data = hashlib.sha256(repr([(a.id, a.boxes, b.boxes) for a, b in zip(photos, cropped, strict=True)]).encode())
    data.update(model.head.zs_weight.numpy().tobytes())
    run = {"start": str(inputs.model or inputs.backbone), "data": data.hexdigest()[:16], **recipe.identity()}
    with state.main_process_first():
        claim(out, run, "detector", WEIGHTS)
        vectors = crop_vectors(cropped, clip, inputs.cache or out / CHECKPOINTS) if recipe.image_weight else None
    del clip

    examples, label_of = [], {name: label for label, name in enumerate(classes)}
    for place, photo in enumerate(photos):
        boxes = torch.tensor([box.corners for box in photo.boxes]).float()
        labels = torch.tensor([label_of[box.name] for box in photo.boxes])
        crops = (crop_boxes(cropped[place]), vectors[place]) if vectors else (torch.empty(0, 4), torch.empty(0, WIDTH))
        examples.append(Example(photo, boxes, labels, place >= humans, *crops))
    counts = model.box_counts
    counts += torch.cat([example.labels for example in examples[:humans]]).bincount(minlength=len(classes))
    counted = torch.tensor([name in given for name in classes]).float()

    sgd = recipe.optimizer == "sgd"
    plan = (_Steps if sgd else Plan)(**recipe.plan(), micro_batch=1, clip=2.0)
    objective = DetectionLoss(model, examples, counted, recipe).to(state.device).to(memory_format=torch.channels_last)
    optimizers = [_sgd(model, recipe.learning_rate)] if sgd else []
    losses = fit(objective, objective.draw_batch, plan, out / CHECKPOINTS, optimizers)
    notes = run | {"photos": humans, "pseudo_photos": len(photos) - humans}
    finish(out, losses, lambda: save_model(model, out, training=notes))
    return losses


def _start(inputs: Inputs, recipe: DetectorRecipe, classes: tuple[str, ...], clip: Clip) -> Cliff:
    own = read_vectors(inputs.vectors, inputs.names)
    settings = Settings(classes, recipe.short_side, recipe.proposals, late_stride=True)
    if inputs.model is None:
        vectors, model = Vocabulary(own, clip)(classes), Cliff.random(settings, recipe.seed)
        load_imagenet(model, inputs.backbone)
        model.head.start_easy()
    else:
        model = load_model(inputs.model)
        earlier, predictor = model.settings.classes, model.roi_heads.box_predictor
        vectors = Vocabulary(dict(zip(earlier, model.head.vectors, strict=True)) | own, clip)(classes)
        counts = dict(zip(earlier, predictor.freq_weight.tolist(), strict=True))
        predictor.freq_weight = torch.tensor([counts.get(name, 0.0) for name in classes])
        model.settings = dataclasses.replace(settings, late_stride=model.settings.late_stride)
    model.head.zs_weight = torch.cat([vectors, torch.zeros(1, WIDTH)]).T.contiguous()
    heads = model.roi_heads
    parts = dict(zip(PARTS, (model.backbone, model.proposal_generator, heads.res5, heads.box_predictor), strict=True))
    for part in (model.backbone.stem, model.backbone.res2, *(parts[name] for name in set(PARTS) - set(recipe.parts))):
        part.requires_grad_(False)
    return model


def _usable(
    photos: Sequence[Photo], names: Collection[str], limit: int | None, skipped: dict[str, str], origin: object
) -> list[Photo]:
    """Those that can be read and show one of `names`, with no other boxes."""
    names = set(names)
    narrowed = (
        dataclasses.replace(photo, boxes=tuple(box for box in photo.clipped() if box.name in names)) for photo in photos
    )
    filled = [photo for photo in narrowed if photo.boxes][:limit]
    found = [photo for photo, _ in read_ahead(filled, Photo.load, skipped, ahead=8)]
    if not found:
        causes = "".join(f"; {name}: {cause}" for name, cause in list(skipped.items())[-1:])
        raise ValueError(f"{origin} has no photo that can be read and has a box to train on{causes}")
    return found


def _sgd(model: Cliff, learning_rate: float) -> torch.optim.Optimizer:
    norms = {p for module in model.modules() if isinstance(module, torch.nn.LayerNorm) for p in module.parameters()}
    groups = [
        {"params": [p for p in model.parameters() if p.requires_grad and (p in norms) == norm], "weight_decay": decay}
        for norm, decay in ((False, 1e-4), (True, 0.0))
    ]
    return torch.optim.SGD(groups, learning_rate, momentum=0.9)
