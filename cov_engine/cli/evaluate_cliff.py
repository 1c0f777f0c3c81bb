"""`eval` for CLIFF's detector and classifier."""

import dataclasses
import json
from argparse import Namespace
from typing import Any

from ..checks import check_int
from ..files import replacing, write_versioned
from .detect import DETECTOR_OPTIONS, open_detector, refuse
from .options import check_folder, protect_inputs, report_skipped

SCORES, RESULTS = "scores.json", "results.json"


def _detect(args: Namespace) -> dict[str, Any]:
    from ..cliff.data import read_coco
    from ..cliff.evaluation import evaluate

    data = read_coco(args.data, args.second)
    report = evaluate(open_detector(args), dataclasses.replace(data, photos=data.photos[: args.limit]), args.seed)
    if args.out:
        with replacing(args.out / RESULTS) as partial:  # COCO's own format, which is a bare list.
            partial.write_text(json.dumps(report.results), encoding="utf-8")
    return {"metric": "AP50"} | {name: value for name, value in vars(report).items() if name != "results"}


def _classify(args: Namespace) -> dict[str, Any]:
    from ..cliff.classifier import Classifier
    from ..cliff.labelled import Labelled

    refuse(args, ("precision", *DETECTOR_OPTIONS))
    data, classifier = Labelled.read(args.data), Classifier.from_pretrained(args.model, args.device)
    data = dataclasses.replace(data, labels=data.labels[: args.limit]).in_order_of(classifier.classes)
    skipped: dict[str, str] = {}
    features, labels = classifier.features(data, skipped)
    scores = {"all": 100 * float((classifier.head.classify(features) == labels).float().mean())}
    return {"metric": "accuracy", "count": len(labels), "scores": scores, "notes": [], "skipped": skipped}


TASKS = {"detect": _detect, "classify": _classify}


def run(args: Namespace) -> int:
    if not args.model:
        raise ValueError(f"--task {args.task} needs --model: a checkpoint, or the folder that `train` wrote")
    refuse(args, ("split", "size", "lora", "tokenizer", "diffusion", "example", "ray", "cache_precision"))
    if args.limit is not None:
        check_int("--limit", args.limit, 1)
    if args.out:
        check_folder(args.out)
        protect_inputs([args.data], [args.out / SCORES, args.out / RESULTS])
    report = {"task": args.task, **TASKS[args.task](args)}
    if args.out:
        write_versioned(args.out / SCORES, report)
    report_skipped(report["skipped"])
    if args.json:
        print(json.dumps({"version": 1, **report}, indent=2))
    else:
        print(f"{args.task}: {report['metric']} on {report['count']} pictures")
        for group, value in report["scores"].items():
            print(f"{group:12}{'no boxes' if value is None else format(value, '.1f'):>9}")
        for note in report["notes"]:
            print(note)
    return int(bool(report["skipped"]))
