"""Training the classifier's head on features that are computed once."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ..files import PathLike, write_versioned
from ..training.loop import CHECKPOINTS, Plan, claim, epoch_rows, finish, fit
from ..weights import fill
from .checkpoint import WEIGHTS, read_resnet, save_weights
from .classes import check_names
from .classifier import SETTINGS, Classifier, TextDiffusion
from .clip import Clip
from .labelled import Labelled
from .recipe import HeadRecipe
from .settings import CLIP
from .vocabulary import Names, Vectors, Vocabulary, read_vectors

BACKBONE = "timm/resnet18.a1_in1k"


def new_classifier(classes: Sequence[str], vectors: Tensor, backbone: PathLike, recipe: HeadRecipe) -> Classifier:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.seed)
        classifier = Classifier(classes, recipe.short_side)
    fill(classifier.backbone, read_resnet(backbone), f"{backbone}, as a ResNet-18,")
    classifier.head.vectors.copy_(vectors)
    return classifier


def fit_head(head: TextDiffusion, features: Tensor, labels: Tensor, recipe: HeadRecipe, state: Path) -> list[float]:
    def draw_batch(rng: np.random.Generator, step: int) -> list[Tensor]:
        rows = torch.from_numpy(epoch_rows(len(labels), recipe.batch_size, recipe.seed, step))
        return [features[rows], labels[rows]]

    return fit(head, draw_batch, Plan(**recipe.plan()), state)


def train_classifier(
    data: Path,
    out: Path,
    recipe: HeadRecipe,
    skipped: dict[str, str],
    classes: Sequence[str] | None = None,
    backbone: PathLike = BACKBONE,
    vectors: Vectors | None = None,
    names: Names | None = None,
    clip: PathLike = CLIP,
) -> list[float]:
    """Write a folder that `Classifier` opens, and return each step's loss. The same call resumes a killed run.

    `classes` are the names whose vectors stand for the data's classes, if not their own.
    """
    state, pictures = PartialState(cpu=not torch.cuda.is_available()), Labelled.read(data)
    classes = pictures.classes if classes is None else check_names("classes", classes)
    if not 1 < len(classes) == len(pictures.classes):
        raise ValueError(f"{data} has {len(pictures.classes)} classes, for {len(classes)} names; it needs two or more")
    texts = Vocabulary(read_vectors(vectors, names), Clip(clip, state.device))(classes)
    classifier = new_classifier(pictures.classes, texts, backbone, recipe).to(state.device)
    digest = hashlib.sha256(pictures.labels.tobytes() + texts.numpy().tobytes()).hexdigest()[:16]
    run = {"start": str(backbone), "data": digest, **recipe.identity()}
    with state.main_process_first():
        claim(out, run, "classifier", WEIGHTS)
    losses = fit_head(classifier.head, *classifier.features(pictures, skipped), recipe, out / CHECKPOINTS)

    def save() -> None:
        write_versioned(out / SETTINGS, {"classes": classifier.classes, "side": classifier.side, "training": run})
        save_weights(classifier, out)

    finish(out, losses, save)
    return losses
