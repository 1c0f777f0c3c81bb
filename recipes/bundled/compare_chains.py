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

from .parallel import commands
from .sources import Data, colour_photos, scenes
from .stages import DDIM_STEPS, RANK

METRICS = {"segmentation": "iou", "depth": "abs_rel", "pose": "iou", "normal": "angular_error", "colorization": "psnr"}
EVERY_METHOD = ("segmentation", "depth")  # The others compare only the lengths, with slerp.
CHAINS = [(0, "rgb"), *((count, method) for count in (1, 2) for method in ("rgb", "linear", "slerp"))]
SEEDS = (0, 1, 2)
PAIRS, STEPS = 200, 100  # One epoch, at two sentences a step.
OPTIONS = ("--preset", "small", "--steps", STEPS, "--batch-size", 2, "--examples", 0, "--rank", RANK)


def compare_chains(out: Path, work: Path) -> None:
    """Every run gets the same pairs and steps, and is scored on validation data."""
    maker, made = ChainMaker(Parts.find(out)), work / "data"
    sets = [
        *zip(scenes(made, "train"), scenes(made, "validation"), strict=True),
        (colour_photos(made), Data("colorization", "coco", made / "coco" / "test")),
    ]
    runs, training, scoring = {}, [], []
    for train, held_out in sets:
        for count, method in CHAINS:
            if count and method != "slerp" and train.task not in EVERY_METHOD:
                continue
            folder, dataset = work / "chains" / f"{train.task}-{count}-{method}", train.find()
            dataset = dataclasses.replace(dataset, items=dataset.items[:PAIRS])
            prepare(maker, train.task, dataset, folder / "shards", ChainSettings(count, method, DDIM_STEPS))
            for seed in SEEDS:
                run = runs[count, method, train.task, seed] = folder / f"seed-{seed}"
                if not (run / TASK_FILE).exists():
                    training.append(
                        ["train", folder / "shards", "--model", out, *OPTIONS, "--seed", seed, "--out", run]
                    )
                if not (run / "scores.json").exists():
                    scoring.append(["eval", *held_out.arguments(), "--model", out, "--lora", run, "--out", run])
    commands(training)
    commands(scoring)

    def cell(count: int, method: str, task: str) -> str:
        if (count, method, task, SEEDS[0]) not in runs:
            return ""
        files = (runs[count, method, task, seed] / "scores.json" for seed in SEEDS)
        scores = [json.loads(path.read_text())["scores"]["model"][METRICS[task]] for path in files]
        return f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"

    print("| intermediates | method |", " | ".join(f"{task} {metric}" for task, metric in METRICS.items()), "|")
    for count, method in CHAINS:
        print(
            f"| {count} | {method if count else 'none'} |",
            " | ".join(cell(count, method, task) for task in METRICS),
            "|",
        )
