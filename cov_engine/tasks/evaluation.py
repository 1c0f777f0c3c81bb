"""Scoring a pipeline on a data set, beside answers that take no skill."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from ..checks import check_int
from ..cluster import PIECE, Cluster, Work, spread
from ..images import contact_sheet
from ..pipeline import Pipeline
from ..preprocess import Preprocess
from ..reading import read_ahead
from . import get_task
from .datasets import Dataset, Item
from .metrics import load_lpips
from .task import Pair, Scores

SHEET_ROWS = 8
AHEAD = 16
SMALLEST = 32  # SSIM's window and AlexNet's pooling need this much.
NO_LPIPS = "LPIPS is left out: AlexNet's weights are not on this machine (--download-lpips fetches them)"

Scored = tuple[dict[str, Scores], list[Image.Image]]  # An item's scores by who answered, and its row for the sheet.


@dataclass(frozen=True)
class Report:
    scores: dict[str, dict[str, float]]  # By who answered, then by metric.
    count: int
    size: int
    skipped: dict[str, str]
    notes: list[str]
    sheet: Image.Image  # Rows of query, intermediates, answer and truth.


@dataclass(frozen=True)
class _Scoring:
    """All that a worker needs beside its pipeline."""

    task: str
    preprocess: Preprocess
    side: int
    download_lpips: bool

    def load(self, item: Item) -> tuple[Image.Image, Pair]:
        pair = get_task(self.task).load(item)
        return self.preprocess.resize(pair.source), pair.view(
            self.preprocess.seen_box(pair.source.size), (self.side,) * 2
        )

    def open_work(
        self, open_pipe: Callable[[], Pipeline], mean_target: Image.Image, options: dict[str, Any]
    ) -> Work[Item, Scored]:
        pipe, task = open_pipe(), get_task(self.task)
        lpips = load_lpips(self.download_lpips) if task.lpips else None
        adapter = pipe.default_task or (None if options.get("examples") else self.task)

        def score(answer: Image.Image, pair: Pair) -> Scores:
            return {**task.score(answer, pair), **({"lpips": lpips(answer, pair.target)} if lpips else {})}

        def work(items: Sequence[Item], skipped: dict[str, str]) -> Iterator[Scored]:
            loaded, queries = tee(each for _, each in read_ahead(items, self.load, skipped, AHEAD))
            for result, (_, pair) in zip(
                pipe.stream((query for query, _ in queries), adapter, **options), loaded, strict=True
            ):
                answers = {
                    "model": result.frames[-1].resize(mean_target.size),
                    "copy of the input": pair.source,
                    "mean target": mean_target,
                    **{who: draw(pair.source) for who, draw in task.baselines},
                }
                yield {who: score(answer, pair) for who, answer in answers.items()}, [*result.chain.frames, pair.target]

        return work


def evaluate(
    open_pipe: Callable[[], Pipeline],
    preprocess: Preprocess,
    task_name: str,
    dataset: Dataset,
    size: int | None = None,
    download_lpips: bool = False,
    cluster: Cluster | None = None,
    **options: Any,
) -> Report:
    """Pictures are compared at `size` pixels square, by default the model's. `options` go to the pipeline."""
    side = preprocess.size[0] if size is None else check_int("size", size, SMALLEST, 4096)
    task, scoring, skipped = (
        get_task(task_name),
        _Scoring(task_name, preprocess, side, download_lpips),
        dict(dataset.skipped),
    )

    # The mean target takes a pass of its own, which keeps memory flat in the size of the data set.
    total, items = np.zeros((side, side, 3)), []
    for item, (_, pair) in read_ahead(dataset.items, scoring.load, skipped, AHEAD):
        total += np.asarray(pair.target)
        items.append(item)
    if not items:
        raise ValueError(f"no item can be read; {': '.join(list(skipped.items())[-1])}")
    mean_target = Image.fromarray(np.rint(total / len(items)).astype(np.uint8))

    scores: dict[str, list[Scores]] = defaultdict(list)
    rows: list[list[Image.Image]] = []
    open_work = partial(scoring.open_work, open_pipe, mean_target, options)
    scored = spread(open_work, items, skipped, options.get("batch_size") or PIECE, cluster)
    for of_item, row in tqdm(scored, "eval", len(items), unit="picture", disable=None):
        for who, each in of_item.items():
            scores[who].append(each)
        if len(rows) < SHEET_ROWS and len(scores["model"]) > len(rows) * len(items) / SHEET_ROWS:
            rows.append(row)
    summaries = {who: task.summarise(each) for who, each in scores.items()}
    notes = [NO_LPIPS] if task.lpips and "lpips" not in summaries["model"] else []
    return Report(summaries, len(scores["model"]), side, skipped, notes, contact_sheet(rows))
