"""Tune a LoRA adapter on code shards. Run it again to resume."""

import dataclasses
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from ..training.presets import PRESETS, Recipe
from .options import add_model, check_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shards", type=Path, nargs="+", help="folders that `prepare` wrote")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the adapter")
    add_model(parser)
    parser.add_argument(
        "--preset", choices=PRESETS, help="the paper's Table S5 or S6 (default: s5, or small for the bundled model)"
    )
    changes = parser.add_argument_group("changes to the preset")
    length = changes.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float)
    length.add_argument("--steps", type=int)
    changes.add_argument("--batch-size", type=int, help="sentences in a step, over all processes")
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


def run(args: Namespace) -> int:
    check_folder(args.out)
    names = [field.name for field in dataclasses.fields(Recipe)]
    changes = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    if args.epochs is not None:
        changes["steps"] = None
    recipe = dataclasses.replace(PRESETS[args.preset or ("s5" if args.model else "small")], **changes)

    from ..parts import Parts
    from ..training.adapter import train_adapter

    losses = train_adapter(Parts.find(args.model, args.tokenizer), args.shards, args.out, recipe)
    tenth = max(1, len(losses) // 10)
    first, last = sum(losses[:tenth]) / tenth, sum(losses[-tenth:]) / tenth
    print(f"{args.out}: {len(losses)} steps; the loss went from {first:.3f} to {last:.3f} (first and last tenth)")
    return 0
