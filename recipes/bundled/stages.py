"""The stages that are `cov-engine` commands: shards, adapters and scores."""

import shutil
from pathlib import Path

import numpy as np
import torch

from cov_engine import Tokenizer
from cov_engine.devices import pick_device
from cov_engine.files import write_versioned
from cov_engine.tasks import TASKS
from cov_engine.training.shards import read_shards
from cov_engine.tuned import TASK_FILE

from .parallel import commands
from .pictures import as_image
from .scenes import render
from .sources import BASE_INTERMEDIATES, INTERMEDIATES, Data, test_data, training_data
from .train_base import train_base

DDIM_STEPS = 10
ADAPTER_STEPS, RANK = 250, 16
BATCHES = dict.fromkeys(TASKS, 16) | {"low_light": 8}


def _folder(each: Data, intermediates: int, work: Path) -> Path:
    return work / "shards" / f"{each.name}-{intermediates}"


def _lengths(each: Data) -> set[int]:
    """The base model learns every task with two intermediates, though not from the teacher's many labels."""
    own = {BASE_INTERMEDIATES[each.task]} | (set() if each.base_only else {INTERMEDIATES[each.task]})
    return own if each.label.startswith("taught") else own | {2}


def prepare_shards(data: Path, out: Path, work: Path) -> None:
    parts = {"decoder": "lvm", "tokenizer": "diffusion/vqvae", "diffusion": "diffusion", "tasks": "tasks"}
    write_versioned(out / "pipeline.json", parts)
    commands(
        [
            *("prepare", *each.arguments(), "--model", out, "--out", _folder(each, count, work)),
            *("--intermediates", count, "--steps", DDIM_STEPS, "--crops", each.crops),
        ]
        for count in (2, 1, 0)
        for each in training_data(data, work / "data")
        if count in _lengths(each)
    )


def _shards(task: str, intermediates: int, data: Path, work: Path) -> list[Path]:
    datasets = (each for each in training_data(data, work / "data") if each.task == task)
    return [_folder(each, intermediates, work) for each in datasets if intermediates in _lengths(each)]


def train_base_on_shards(data: Path, out: Path, work: Path) -> None:
    tokenizer, chains = Tokenizer.from_pretrained(out / "diffusion" / "vqvae", device=pick_device(None)), {}
    for task in TASKS:
        _, codes = read_shards(_shards(task, 2, data, work), tokenizer)
        _, ends = read_shards(_shards(task, BASE_INTERMEDIATES[task], data, work), tokenizer)
        # A chain with one intermediate has the mean of the two, which saves running diffusion again.
        middles = (tokenizer.codebook[part].mean(1).mT[..., None] for part in codes[:, 1:3].split(1024))
        middle = torch.cat([tokenizer.quantise(latents) for latents in middles]).flatten(1).cpu()
        chains[task] = {0: ends[:, [0, -1]], 1: torch.stack([codes[:, 0], middle, codes[:, 3]], 1), 2: codes}
    train_base(chains, tokenizer.codebook.cpu(), out / "lvm", work)


def train_adapters(data: Path, out: Path, work: Path) -> None:
    commands(
        [
            *("train", *_shards(task, INTERMEDIATES[task], data, work), "--model", out, "--preset", "small"),
            *("--steps", ADAPTER_STEPS, "--batch-size", BATCHES[task], "--micro-batch", BATCHES[task]),
            *("--rank", RANK, "--out", work / "adapters" / task),
        ]
        for task in TASKS
        if not (work / "adapters" / task / TASK_FILE).exists()
    )
    shutil.copytree(work / "adapters", out / "tasks", ignore=shutil.ignore_patterns("loss.png"), dirs_exist_ok=True)
    as_image(render(np.random.default_rng(3)).photo).save(out / "scene.png")  # For the demo; no adapter saw it.


def score(data: Path, out: Path, work: Path) -> None:
    commands(
        [
            *("eval", *each.arguments(), "--model", out, "--out", work / "scores" / each.name),
            *(("--size", 64) if each.task == "low_light" else ()),
        ]
        for each in test_data(data, work / "data")
    )
