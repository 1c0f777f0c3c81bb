"""Write the networks as ONNX graphs, for the onnx and tensorrt backends."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..checks import check_choice
from ..parts import PARTS, Parts
from .options import add_diffusion, add_model


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_diffusion(parser)
    merged = parser.add_mutually_exclusive_group()
    merged.add_argument("--task", help="the model's own adapter to merge into the decoder")
    merged.add_argument("--lora", help="or an adapter's folder or hub name")
    merged.add_argument("--detector", metavar="CHECKPOINT", help="export this CLIFF detector instead, in fp32")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all three")
    parser.add_argument("--precision", default="fp32", help="fp32 (default), fp16, or for the decoder int8 or int4")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")


def _detector(args: Namespace) -> dict[str, float]:
    check_choice("with --detector, --precision", args.precision, ("fp32",))
    if args.model or args.tokenizer or args.diffusion or args.parts is not PARTS:
        raise ValueError("--model, --tokenizer, --diffusion and --parts do not apply to --detector")

    from ..cliff.checkpoint import load_model
    from ..cliff.export import export_detector

    return export_detector(load_model(args.detector), args.out)


def _pipeline(args: Namespace) -> dict[str, float]:
    from ..runtimes.export import export

    # With --parts, a decoder needs no tokenizer.
    parts = Parts.find(args.model, args.tokenizer or (None if "tokenizer" in args.parts else "unused"), args.diffusion)
    tasks = {folder.name: folder for folder in parts.tasks}
    lora = args.lora if args.task is None else tasks[check_choice("--task", args.task, tasks)]
    return export(parts, lora, args.parts, args.precision, args.out)


def run(args: Namespace) -> int:
    for name, error in (_detector if args.detector else _pipeline)(args).items():
        print(f"{name:12} differs from its source by {error:.1e}")
    print(f"Wrote {args.out}")
    return 0
