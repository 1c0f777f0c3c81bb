"""The paper's Tables S1 and S2 at the bundled model's scale: which chains make the best adapter?"""

import dataclasses
import json
from pathlib import Path

import numpy as np

from cov_engine.chain_maker import ChainMaker
from cov_engine.diffusion.settings import ChainSettings
from cov_engine.parts import Parts
from cov_engine.training.prepare import prepare
from cov_engine.tuned import TASK_FILE

from .sources import scenes
from .stages import DDIM_STEPS, command

METRICS = {"segmentation": "iou", "depth": "abs_rel"}
CHAINS = [(0, "rgb"), *((count, method) for count in (1, 2) for method in ("rgb", "linear", "slerp"))]
SEEDS = (0, 1, 2)
PAIRS, STEPS = 200, 100  # One epoch, at two sentences a step.


def compare_chains(out: Path, work: Path) -> None:
    """Every run gets the same pairs and steps, and is scored on the validation scenes."""
    maker = ChainMaker(Parts.find(out))
    table: dict[tuple[int, str], dict[str, list[float]]] = {}
    for seed in SEEDS:
        for train, held_out in zip(scenes(work / "data", "train"), scenes(work / "data", "validation"), strict=True):
            for count, method in CHAINS if train.task in METRICS else ():
                folder = work / "chains" / f"{train.task}-{count}-{method}"
                run, dataset = folder / f"seed-{seed}", train.find()
                if not (run / TASK_FILE).exists():
                    dataset = dataclasses.replace(dataset, items=dataset.items[:PAIRS])
                    prepare(maker, train.task, dataset, folder / "shards", ChainSettings(count, method, DDIM_STEPS))
                    options = (
                        "--preset",
                        "small",
                        "--steps",
                        STEPS,
                        "--batch-size",
                        2,
                        "--examples",
                        0,
                        "--seed",
                        seed,
                    )
                    command("train", folder / "shards", "--model", out, *options, "--out", run)
                if not (run / "scores.json").exists():
                    command("eval", *held_out.arguments(), "--model", out, "--lora", run, "--out", run)
                score = json.loads((run / "scores.json").read_text())["scores"]["model"][METRICS[train.task]]
                table.setdefault((count, method), {}).setdefault(train.task, []).append(score)

    print("| intermediates | method |", " | ".join(f"{task} {metric}" for task, metric in METRICS.items()), "|")
    for (count, method), row in table.items():
        cells = " | ".join(f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}" for scores in row.values())
        print(f"| {count} | {method if count else 'none'} | {cells} |")
