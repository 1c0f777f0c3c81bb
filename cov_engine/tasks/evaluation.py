"""Scoring a pipeline on a data set, beside answers that take no skill."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from ..checks import check_int
from ..images import contact_sheet
from ..pipeline import Pipeline
from ..reading import read_ahead
from . import get_task
from .datasets import Dataset, Item
from .metrics import load_lpips
from .task import Pair, Scores

SHEET_ROWS = 8
AHEAD = 16
SMALLEST = 32  # SSIM's window and AlexNet's pooling need this much.


@dataclass(frozen=True)
class Report:
    scores: dict[str, dict[str, float]]  # By who answered, then by metric.
    count: int
    size: int
    skipped: dict[str, str]
    notes: list[str]
    sheet: Image.Image  # Rows of query, intermediates, answer and truth.


def evaluate(
    pipe: Pipeline,
    task_name: str,
    dataset: Dataset,
    size: int | None = None,
    download_lpips: bool = False,
    **options: Any,
) -> Report:
    """Pictures are compared at `size` pixels square, by default the model's. `options` go to the pipeline."""
    task, preprocess = get_task(task_name), pipe.tokenizer.preprocess
    side = preprocess.size[0] if size is None else check_int("size", size, SMALLEST, 4096)
    shape, skipped = (side, side), dict(dataset.skipped)
    lpips = load_lpips(download_lpips) if task.lpips else None
    notes = ["LPIPS is left out: AlexNet's weights are not on this machine (--download-lpips fetches them)"]

    def load(item: Item) -> tuple[Image.Image, Pair]:
        pair = task.load(item)
        return preprocess.resize(pair.source), pair.view(preprocess.seen_box(pair.source.size), shape)

    # The mean target takes a pass of its own, which keeps memory flat in the size of the data set.
    total, items = np.zeros((side, side, 3)), []
    for item, (_, pair) in read_ahead(dataset.items, load, skipped, AHEAD):
        total += np.asarray(pair.target)
        items.append(item)
    if not items:
        raise ValueError(f"no item can be read; {': '.join(list(skipped.items())[-1])}")
    mean_target = Image.fromarray(np.rint(total / len(items)).astype(np.uint8))

    loaded, queries = tee(each for _, each in read_ahead(items, load, skipped, AHEAD))
    results = pipe.stream((query for query, _ in queries), **options)
    scores: dict[str, list[Scores]] = defaultdict(list)
    rows: list[list[Image.Image]] = []
    for result, (_, pair) in tqdm(zip(results, loaded, strict=True), "eval", len(items), unit="picture", disable=None):
        answers = {
            "model": result.frames[-1].resize(shape),
            "copy of the input": pair.source,
            "mean target": mean_target,
        }
        for who, answer in (answers | {who: draw(pair.source) for who, draw in task.baselines}).items():
            scores[who].append({**task.score(answer, pair), **({"lpips": lpips(answer, pair.target)} if lpips else {})})
        if len(rows) < SHEET_ROWS and len(scores["model"]) > len(rows) * len(items) / SHEET_ROWS:
            rows.append([*result.chain.frames, pair.target])
    return Report(
        {who: task.summarise(each) for who, each in scores.items()},
        len(scores["model"]),
        side,
        skipped,
        notes if task.lpips and not lpips else [],
        contact_sheet(rows),
    )
