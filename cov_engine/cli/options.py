"""Options and reports that several commands share."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cluster import Cluster
from ..diffusion.settings import METHODS
from ..tasks import TASKS

if TYPE_CHECKING:
    from ..pipeline import Pipeline

PRECISION_HELP = (
    "fp32, fp16, bf16, or for the decoder int8, fp8 or int4 (default: the decoder as stored, diffusion in fp32)"
)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="the decoder's folder or hub name (default: the bundled model)")
    parser.add_argument("--tokenizer", help="its VQGAN's folder or hub name")


def add_diffusion(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--diffusion", help="a diffusers folder or hub name (default: the bundled one, or with --model SD 2.1-base)"
    )


def add_hardware(parser: ArgumentParser, precision: bool = True) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--backend",
        default="auto",
        help="auto (default), triton, cpu, torch; for an export onnx, onnx-tensorrt or tensorrt",
    )
    if precision:
        parser.add_argument("--precision", help=PRECISION_HELP)


def add_cache_precision(parser: ArgumentParser) -> None:
    parser.add_argument("--cache-precision", choices=["fp8"], help="halve the KV cache")


def add_cluster(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run on this Ray cluster, whose machines must see the same files"
    )
    parser.add_argument("--workers", type=int, help="with --ray (default: one for each GPU, or for each machine)")


def cluster_of(args: Namespace) -> Cluster | None:
    if args.ray is None and args.workers is not None:
        raise ValueError("--workers needs --ray")
    if args.ray is not None and args.device not in (None, "cpu", "cuda"):
        raise ValueError(f"Ray chooses each worker's GPU, so --device is cpu or cuda, not {args.device}")
    return None if args.ray is None else Cluster(args.ray, args.workers, args.device)


def add_chain(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--intermediates", type=int, default=2, metavar="L", help="frames between the ends (default: 2)"
    )
    parser.add_argument("--steps", type=int, default=50, help="DDIM steps each way (default: 50)")
    parser.add_argument(
        "--method",
        default="slerp",
        choices=METHODS,
        help="slerp or linear in noise, or linear in RGB",
    )


def add_data(parser: ArgumentParser, tasks: Sequence[str] = TASKS) -> None:
    parser.add_argument("data", type=Path, help="a folder of sources, a data set's folder, or COCO JSON")
    parser.add_argument("second", type=Path, nargs="?", metavar="targets", help="the targets' folder, or COCO's photos")
    parser.add_argument("--task", required=True, choices=tasks)
    parser.add_argument("--split", help="a subfolder of both sources and targets, such as BSDS's train or val")


def add_pipeline(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--lora", help="a tuned adapter's folder or hub name")
    add_diffusion(parser)
    add_hardware(parser)
    add_cache_precision(parser)
    add_cluster(parser)
    parser.add_argument(
        "--example",
        nargs=2,
        action="append",
        type=Path,
        metavar=("SOURCE", "TARGET"),
        help="an example pair; repeatable",
    )
    parser.add_argument("--intermediates", type=int, metavar="L", help="frames before the answer (default: the task's)")
    parser.add_argument(
        "--temperature", type=float, help="default: the task's, which is greedy unless it says otherwise"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--window", type=int, help="tokens checked in one pass, 1 to 64 (default: adapts)")
    parser.add_argument("--batch-size", type=int, help="the most pictures decoded together (default: 8; on a GPU 64)")


def open_pipeline(args: Namespace) -> "Pipeline":
    from ..pipeline import Pipeline

    return Pipeline.from_pretrained(
        args.model,
        args.tokenizer,
        args.lora,
        args.diffusion,
        args.device,
        args.backend,
        args.precision,
        args.cache_precision,
    )


def call_options(args: Namespace) -> dict[str, Any]:
    same = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed", "window", "batch_size")}
    return {"examples": args.example, "num_intermediates": args.intermediates, "progress": True, **same}


def check_folder(out: Path) -> None:
    if not (nearest := next(path for path in (out, *out.parents) if path.exists())).is_dir():
        raise ValueError(f"--out must be a folder, and {nearest} is a file")


def protect_inputs(inputs: Iterable[Path], outputs: Iterable[Path]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        return path.stat().st_dev, path.stat().st_ino

    given = {identity(path) for path in inputs}  # Also raises for an input that is not there.
    for path in outputs:
        if path.exists() and identity(path) in given:
            raise ValueError(f"the output {path} would replace an input; choose another --out")


def report_skipped(skipped: Mapping[str, str]) -> None:
    for name, cause in skipped.items():
        print(f"skipped {name}: {cause}", file=sys.stderr)
