"""Tune a LoRA adapter on code shards, or train CLIFF's detector or classifier. Run it again to resume."""

import dataclasses
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from ..checks import check_choice
from ..cliff.recipe import DETECTOR_PRESETS, PARTS, DetectorRecipe, HeadRecipe
from ..training.presets import PRESETS, Recipe
from .detect import add_vectors, split_names
from .options import add_model, check_folder, report_skipped


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        type=Path,
        nargs="+",
        help="folders that `prepare` wrote; to detect, COCO JSON and its photos; to classify, labelled pictures",
    )
    parser.add_argument("--task", choices=("detect", "classify"), help="train CLIFF in place of an adapter")
    parser.add_argument("--out", type=Path, required=True, help="the folder for what is trained")
    add_model(parser)
    parser.add_argument(
        "--preset",
        choices=PRESETS | DETECTOR_PRESETS,
        help="the paper's Table S5 or S6 (default: s5, or small for the bundled model); to detect, paper, rpn or head",
    )
    changes = parser.add_argument_group("changes to the preset")
    length = changes.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float)
    length.add_argument("--steps", type=int)
    changes.add_argument("--batch-size", type=int, help="sentences or pictures in a step, over all processes")
    changes.add_argument("--micro-batch", type=int, help="sentences in one forward pass; the rest accumulate")
    changes.add_argument("--learning-rate", type=float)
    changes.add_argument("--warmup", type=float, help="the share of the steps")
    changes.add_argument("--rank", type=int)
    changes.add_argument("--alpha", type=int)
    changes.add_argument("--dropout", type=float)
    changes.add_argument("--examples", type=int, nargs="+", help="example chains in a sentence; each step draws one")
    changes.add_argument("--own-frames", action=BooleanOptionalAction, help="train on the frames that the model draws")
    changes.add_argument("--soft-labels", action=BooleanOptionalAction, help="share labels among similar codes")
    changes.add_argument("--distance-weight", type=float, help="of the distance between drawn and true codes")
    changes.add_argument("--bf16", action=BooleanOptionalAction)
    changes.add_argument("--gradient-checkpointing", action=BooleanOptionalAction)
    changes.add_argument("--save-every", type=int, help="steps between checkpoints")
    changes.add_argument("--seed", type=int)

    cliff = parser.add_argument_group("CLIFF's detector and classifier")
    cliff.add_argument("--backbone", help="an ImageNet ResNet's folder or hub name (default: timm's ResNet-50, or 18)")
    add_vectors(cliff)
    cliff.add_argument("--short-side", type=int, help="pictures are resized to this")
    cliff.add_argument("--classes", nargs="+", metavar="NAME", help="classify: other names for the data's, in order")
    detector = parser.add_argument_group("the detector alone")
    detector.add_argument("--pseudo-boxes", type=Path, help="COCO JSON of boxes that a model guessed")
    detector.add_argument("--crop-boxes", type=Path, help="COCO JSON of boxes for the image loss (default: the others)")
    detector.add_argument("--cache", type=Path, help="a folder in which to keep CLIP's crop vectors for later runs")
    detector.add_argument("--limit", type=int, help="train on only the first so many photos")
    detector.add_argument("--base-only", action=BooleanOptionalAction, help="use human boxes of COCO's 48 base classes")
    detector.add_argument("--augment", action=BooleanOptionalAction, help="flip and rescale the photos")
    detector.add_argument("--parts", nargs="+", choices=PARTS, help="those that train; the others are frozen")
    detector.add_argument("--optimizer", choices=("sgd", "adamw"))
    detector.add_argument("--pseudo-batch", type=int, help="photos with pseudo-boxes in a step")
    detector.add_argument("--proposals", type=int, help="regions classified in a photo at test time")
    detector.add_argument("--regions", type=int, help="regions sampled from a photo in training")
    for term in ("kl", "image", "text", "pseudo"):
        default = getattr(DetectorRecipe, f"{term}_weight")
        detector.add_argument(f"--{term}-weight", type=float, help=f"of that loss (default: {default:g})")


def _take(given: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Remove and return the options that are fields of a dataclass."""
    return {field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given}


def _refuse_rest(given: dict[str, Any], what: str) -> None:
    if given:
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} does not apply to {what}")


def _adapter(data: list[Path], out: Path, given: dict[str, Any], skipped: dict[str, str]) -> list[float]:
    model, tokenizer, changes = given.pop("model", None), given.pop("tokenizer", None), _take(given, Recipe)
    preset = check_choice("--preset", given.pop("preset", "s5" if model else "small"), PRESETS)
    _refuse_rest(given, "an adapter; for CLIFF, pass --task")
    if "epochs" in changes:
        changes["steps"] = None
    recipe = dataclasses.replace(PRESETS[preset], **changes)

    from ..parts import Parts
    from ..training.adapter import train_adapter

    return train_adapter(Parts.find(model, tokenizer), data, out, recipe)


def _detector(data: list[Path], out: Path, given: dict[str, Any], skipped: dict[str, str]) -> list[float]:
    preset = check_choice("--preset", given.pop("preset", "paper"), DETECTOR_PRESETS)
    recipe = dataclasses.replace(DETECTOR_PRESETS[preset], **_take(given, DetectorRecipe))
    if len(data) > 2:
        raise ValueError(f"--task detect takes COCO JSON and the folder of its photos, not {len(data)} paths")

    from ..cliff.training import Inputs, train_detector

    inputs = Inputs(data[0], data[1] if data[1:] else None, **_take(given, Inputs))
    _refuse_rest(given, "--task detect")
    return train_detector(inputs, out, recipe, skipped)


def _classifier(data: list[Path], out: Path, given: dict[str, Any], skipped: dict[str, str]) -> list[float]:
    recipe = HeadRecipe(**_take(given, HeadRecipe))
    options = {name: given.pop(name) for name in ("backbone", "vectors", "names", "clip") if name in given}
    classes = split_names(given.pop("classes", None))
    _refuse_rest(given, "--task classify")
    if len(data) > 1:
        raise ValueError(f"--task classify takes one .npz file or one folder of classes, not {len(data)} paths")

    from ..cliff.classifier_training import train_classifier

    return train_classifier(data[0], out, recipe, skipped, classes, **options)


TRAINERS = {None: _adapter, "detect": _detector, "classify": _classifier}


def run(args: Namespace) -> int:
    check_folder(args.out)
    fixed = ("command", "data", "out", "task")
    given = {name: value for name, value in vars(args).items() if value is not None and name not in fixed}
    skipped: dict[str, str] = {}
    losses = TRAINERS[args.task](args.data, args.out, given, skipped)
    report_skipped(skipped)
    tenth = max(1, len(losses) // 10)
    first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
    print(f"{args.out}: {len(losses)} steps; the loss went from {first:.3f} to {last:.3f} (first and last tenth)")
    return int(bool(skipped))
