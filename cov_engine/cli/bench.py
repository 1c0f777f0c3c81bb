"""Time the paper's Table S3, a diffusion chain and the peers on this machine."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bench.sentences import SENTENCES
from ..checks import check_int
from ..files import write_versioned
from ..lvm.config import SHAPES
from . import options

if TYPE_CHECKING:
    from ..bench.settings import Settings

WORKS = ("sentences", "passes", "chain", "operators", "tokenizer", "detector")
PEERS = ("eager", "compiled")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--work", nargs="+", choices=WORKS, help="default: all; on a CPU all but the chain, which takes minutes")
    add("--model", nargs="+", help=f"{', '.join(SHAPES)} or a checkpoint (default: all three; on a CPU the first)")
    add("--precision", nargs="+", default=[None], help=options.PRECISION_HELP)
    add("--sentence", nargs="+", choices=SENTENCES, default=list(SENTENCES), help="rows of Table S3 (default: all)")
    add("--batch", nargs="+", type=int, help="default: 1 8 64; on a CPU 1 8")
    add(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="they run the first sentence and batch (default: both)"
    )
    add("--repeats", type=int, default=3)
    add("--steps", type=int, default=50, help="the chain's DDIM steps each way (default: 50)")
    options.add_hardware(parser, precision=False)
    options.add_cache_precision(parser)
    add("--out", type=Path, help="a folder for bench.md, bench.json and bench.png")
    add("--json", action="store_true", help="print JSON in place of the table")


def checked(args: Namespace, **chosen: Any) -> "Settings":
    """Everything that can be refused is, before any model is built."""
    from cov_kernels import choose_backend

    from ..bench.models import open_weights
    from ..bench.settings import Settings
    from ..devices import Precision, pick_device
    from ..runtimes.folder import RUNTIMES, import_runtime

    device = pick_device(args.device)
    if args.backend in RUNTIMES:
        import_runtime(args.backend, device)
    settings = Settings(
        device,
        args.backend if args.backend in RUNTIMES else choose_backend(args.backend, device),
        cache_precision=args.cache_precision,
        steps=check_int("--steps", args.steps, 1, 999),
        **chosen,
    )
    for weights in settings.precisions:
        Precision(weights, settings.cache_precision)
    for batch in settings.batches:
        check_int("--batch", batch, 1)
    longest = max(SENTENCES[name].prompt + SENTENCES[name].new for name in settings.sentences)
    for model in settings.models:
        if (context := open_weights(model, device).config.max_positions) < longest:
            raise ValueError(f"{model} has a context of {context}, and the longest --sentence takes {longest}")
    if args.out:
        options.check_folder(args.out)
    return settings


def run(args: Namespace) -> int:
    from ..bench.suite import jobs_of, run_jobs
    from ..devices import pick_device

    on_gpu = pick_device(args.device).type == "cuda"
    settings = checked(
        args,
        works=tuple(args.work or (work for work in WORKS if on_gpu or work != "chain")),
        models=tuple(args.model or list(SHAPES)[: None if on_gpu else 1]),
        precisions=tuple(args.precision),
        sentences=tuple(args.sentence),
        batches=tuple(args.batch or ((1, 8, 64) if on_gpu else (1, 8))),
        peers=tuple(args.peers),
        repeats=check_int("--repeats", args.repeats, 1),
    )
    report = run_jobs(jobs_of(settings), settings.device)
    print(json.dumps(report.content(), indent=2) if args.json else report.text())
    if args.out and report.measurements:
        write_versioned(args.out / "bench.json", report.content())
        (args.out / "bench.md").write_text(report.text() + "\n", encoding="utf-8")
        report.plot(args.out / "bench.png")
    return 0 if not report.failures else 1 if report.measurements else 2
