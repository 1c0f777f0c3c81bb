"""Turn pairs into diffusion chains and store their codes. Run it again to resume."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from .options import (
    add_chain,
    add_cluster,
    add_data,
    add_diffusion,
    add_hardware,
    add_model,
    check_folder,
    cluster_of,
    report_skipped,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_data(parser)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the code shards")
    parser.add_argument("--crops", type=int, default=1, help="chains from each pair: the whole, then random parts")
    add_chain(parser)
    add_model(parser)
    add_diffusion(parser)
    add_hardware(parser)
    add_cluster(parser)


def run(args: Namespace) -> int:
    from ..tasks.datasets import Dataset

    check_folder(args.out)
    dataset, cluster = Dataset.find(args.task, args.data, args.second, args.split), cluster_of(args)

    from ..chain_maker import ChainMaker
    from ..diffusion.settings import ChainSettings
    from ..parts import Parts
    from ..training.prepare import prepare

    parts, settings = (
        Parts.find(args.model, args.tokenizer, args.diffusion),
        ChainSettings(args.intermediates, args.method, args.steps),
    )
    open_maker = partial(ChainMaker, parts, args.device, args.backend, args.precision)
    maker = ChainMaker(parts, "cpu") if cluster else open_maker()
    done = prepare(
        maker, args.task, dataset, args.out, settings, args.crops, (cluster, open_maker) if cluster else None
    )
    report_skipped(done.skipped)
    print(f"{args.out}: {done.added} pairs added, {done.found_done} there already, {len(done.skipped)} files skipped")
    return 0 if done.added + done.found_done else 2
