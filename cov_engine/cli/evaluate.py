"""Score a task on held-out pairs, beside copying the input and the mean target; or score CLIFF on labelled photos."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from functools import cache, partial
from pathlib import Path

from ..tasks import TASKS
from . import evaluate_cliff
from .detect import DETECTOR_OPTIONS, add_detector, refuse
from .options import (
    add_data,
    add_pipeline,
    call_options,
    check_folder,
    cluster_of,
    open_pipeline,
    protect_inputs,
    report_skipped,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_data(parser, (*TASKS, *evaluate_cliff.TASKS))
    parser.add_argument("--out", type=Path, help="a folder for scores.json, and sheet.png or a detector's results.json")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--size", type=int, help="the side at which pictures are compared (default: the model's)")
    parser.add_argument("--limit", type=int, help="score only the first so many items")
    parser.add_argument("--download-lpips", action="store_true", help="fetch AlexNet (233 MB) for pose's LPIPS")
    add_pipeline(parser)
    add_detector(parser.add_argument_group("with --task detect"))


def run(args: Namespace) -> int:
    if args.task in evaluate_cliff.TASKS:
        return evaluate_cliff.run(args)
    refuse(args, DETECTOR_OPTIONS)

    from ..checks import check_int
    from ..files import replacing
    from ..images import save_image
    from ..tasks.datasets import Dataset

    dataset = Dataset.find(args.task, args.data, args.second, args.split)
    if args.out:
        check_folder(args.out)
        files = (path for item in dataset.items for path in (item.source, item.target) if path and path.exists())
        protect_inputs(files, [args.out / "sheet.png"])
    if args.limit is not None:
        dataset = dataclasses.replace(dataset, items=dataset.items[: check_int("--limit", args.limit, 1)])

    from ..parts import Parts
    from ..tasks.evaluation import evaluate

    cluster = cluster_of(args)
    open_pipe = partial(open_pipeline, args) if cluster else cache(partial(open_pipeline, args))
    tokenizer = Parts.find(args.model, args.tokenizer).open_tokenizer() if cluster else open_pipe().tokenizer
    scoring = (args.task, dataset, args.size, args.download_lpips, cluster)
    report = evaluate(open_pipe, tokenizer.preprocess, *scoring, **call_options(args))
    fields = {name: value for name, value in vars(report).items() if name != "sheet"}
    text = json.dumps({"version": 1, "task": args.task, **fields}, indent=2)
    if args.out:
        save_image(report.sheet, args.out / "sheet.png")
        with replacing(args.out / "scores.json") as temporary:
            temporary.write_text(text + "\n", encoding="utf-8")
    report_skipped(report.skipped)
    if args.json:
        print(text)
        return 0
    metrics = list(report.scores["model"])
    print(f"{args.task}: {report.count} pictures at {report.size}x{report.size}")
    print(" " * 18 + "".join(f"{metric:>19}" for metric in metrics))
    for who, scores in report.scores.items():
        print(f"{who:18}" + "".join(f"{scores[metric]:19.3f}" for metric in metrics))
    print(*report.notes, sep="\n", end="\n" * bool(report.notes))
    return 0
