"""The stages that are `cov-engine` commands: shards for the base model, adapters and scores."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

from cov_engine import Tokenizer, cli
from cov_engine.files import write_versioned
from cov_engine.tasks import TASKS
from cov_engine.training.shards import read_shards
from cov_engine.tuned import TASK_FILE

from .pictures import as_image
from .scenes import render
from .sources import Data, test_data, training_data, tuning_data
from .train_base import train_base

DDIM_STEPS = 10
ADAPTER_STEPS = {
    "low_light": 900,
    "colorization": 200,
    "edge": 1200,
    "segmentation": 600,
    "pose": 300,
    "depth": 250,
    "normal": 250,
}
INTERMEDIATES = dict.fromkeys(TASKS, 2) | {"segmentation": 0, "edge": 0}  # They scored best without.


def command(*arguments: object) -> None:
    if cli.main([str(argument) for argument in arguments]):
        raise SystemExit(f"cov-engine {arguments[0]} failed")


def shards(datasets: Iterable[Data], task: str, intermediates: int, out: Path, work: Path) -> list[Path]:
    """The task's folders of shards, prepared if they are not yet."""
    folders = []
    for each in datasets:
        if each.task == task:
            folders.append(work / "shards" / f"{each.name}-{intermediates}")
            options = ("--intermediates", intermediates, "--steps", DDIM_STEPS, "--crops", each.crops)
            command("prepare", *each.arguments(), "--model", out, *options, "--out", folders[-1])
    return folders


def train_base_on_shards(data: Path, out: Path, work: Path) -> None:
    parts = {"decoder": "lvm", "tokenizer": "diffusion/vqvae", "diffusion": "diffusion", "tasks": "tasks"}
    write_versioned(out / "pipeline.json", parts)
    if not (out / "lvm" / "config.json").exists():  # `prepare` reads the decoder's family before there is a decoder.
        (out / "lvm").mkdir(exist_ok=True)
        (out / "lvm" / "config.json").write_text('{"model_type": "llama"}')

    tokenizer, chains = Tokenizer.from_pretrained(out / "diffusion" / "vqvae"), {}
    for task in TASKS:
        _, codes = read_shards(shards(training_data(data, work / "data"), task, 2, out, work), tokenizer)
        # A chain with one intermediate has the mean of the two, which saves running diffusion again.
        middles = [tokenizer.codebook[part].mean(1).mT[..., None] for part in codes[:, 1:3].split(256)]
        middle = torch.cat([tokenizer.quantise(latents) for latents in middles]).flatten(1)
        chains[task] = {0: codes[:, [0, 3]], 1: torch.stack([codes[:, 0], middle, codes[:, 3]], 1), 2: codes}
    train_base(chains, tokenizer.codebook, out / "lvm", work)


def train_adapters(data: Path, out: Path, work: Path) -> None:
    for task, steps in ADAPTER_STEPS.items():
        tuned = work / "adapters" / task
        if not (tuned / TASK_FILE).exists():
            folders = shards(tuning_data(data, work / "data"), task, INTERMEDIATES[task], out, work)
            command("train", *folders, "--model", out, "--preset", "small", "--steps", steps, "--out", tuned)
        shutil.copytree(tuned, out / "tasks" / task, ignore=shutil.ignore_patterns("loss.png"), dirs_exist_ok=True)
    as_image(render(np.random.default_rng(3)).photo).save(out / "scene.png")  # For the demo; no adapter saw it.


def score(data: Path, out: Path, work: Path) -> None:
    for each in test_data(data, work / "data"):
        size = ("--size", 64) if each.task == "low_light" else ()
        command("eval", *each.arguments(), "--model", out, *size, "--out", work / "scores" / each.name)
