"""Write a Perfetto trace, and list the slowest kernels with their distance from the roofline."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from ..bench.sentences import SENTENCES
from ..checks import check_choice, check_int
from ..files import write_versioned
from ..lvm.config import SHAPES
from ..lvm.window import MOST_ROWS
from . import bench, options

SHOWN = 20


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--work", choices=("decoder", "chain"), default="decoder")
    add("--model", default="lvm-300m", help=f"{', '.join(SHAPES)} or a checkpoint (default: lvm-300m)")
    add("--sentence", choices=SENTENCES, default="plain", help="a row of Table S3 (default: plain)")
    add("--batch", type=int, default=1)
    add("--window", type=int, default=1, help="tokens checked in one pass, 1 to 64 (default: 1)")
    add("--steps", type=int, default=2, help="the chain's DDIM steps each way (default: 2)")
    options.add_hardware(parser)
    options.add_cache_precision(parser)
    add("--out", type=Path, default=Path("profile"), help="a folder for trace.json and kernels.json (default: profile)")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(args: Namespace) -> int:
    from cov_kernels import BACKENDS

    from ..bench.ceilings import Ceilings
    from ..bench.profiling import profile_chain, profile_decoder
    from ..bench.report import describe, milliseconds, table

    check_choice("--backend", args.backend, ("auto", *BACKENDS))  # A runtime's kernels are for its own profiler.
    window, trace = check_int("--window", args.window, 1, MOST_ROWS), args.out / "trace.json"
    one = {"models": args.model, "precisions": args.precision, "sentences": args.sentence, "batches": args.batch}
    settings = bench.checked(args, works=(), peers=(), repeats=1, **{name: (value,) for name, value in one.items()})
    ceilings = Ceilings.measure(settings.device)
    if args.work == "chain":
        kernels = profile_chain(settings, ceilings, trace)
    else:
        kernels = profile_decoder(settings, window, ceilings, trace)
    content = {"ceilings": asdict(ceilings), "kernels": [asdict(kernel) for kernel in kernels]}
    write_versioned(args.out / "kernels.json", content)
    if args.json:
        print(json.dumps(content, indent=2))
        return 0

    total = sum(kernel.seconds for kernel in kernels)
    header = ("kernel", "calls", "ms a pass", "share", "roofline ms", "bound by", "times the roofline")
    rows = [
        [
            *(each.name, str(each.calls), milliseconds(each.seconds), f"{each.seconds / total:.0%}"),
            *(milliseconds(each.least_seconds), each.bound, f"{each.seconds / each.least_seconds:.2f}"),
        ]
        for each in kernels[:SHOWN]
    ]
    summary = f"All {len(kernels)} kinds take {milliseconds(total)} ms. Open {trace} at https://ui.perfetto.dev"
    print(describe(ceilings), table(header, rows), summary, sep="\n\n")
    return 0
