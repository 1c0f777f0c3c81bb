"""Train the bundled model from nothing, on two cores in about two hours. Every stage resumes where it stopped."""

import argparse
import logging
from pathlib import Path

import numpy as np
import torch

from .compare_chains import compare_chains
from .data import TrainingPhotos
from .datasets import write_datasets
from .pictures import task_frames
from .sources import training_data
from .stages import score, train_adapters, train_base_on_shards
from .train_denoiser import train_denoiser
from .train_tokenizer import train_tokenizer

STAGES = ("datasets", "tokenizer", "denoiser", "base", "chains", "adapters", "scores")


def main() -> None:
    parser = argparse.ArgumentParser("python -m recipes.bundled", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with lol/, coco/, bsds500/ and depth/")
    parser.add_argument("--out", type=Path, default=Path("work/model"), help="the model's folder")
    parser.add_argument("--work", type=Path, default=Path("work"), help="for data sets, shards and checkpoints")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    args = parser.parse_args()
    data, out, work = args.data.resolve(), args.out, args.work
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("cov_engine.training").setLevel(logging.INFO)

    def frames() -> list[np.ndarray]:
        return task_frames(np.random.default_rng(2), training_data(data, work / "data"))

    stages = {
        "datasets": lambda: write_datasets(TrainingPhotos.read(data), data, work / "data"),
        "tokenizer": lambda: train_tokenizer(TrainingPhotos.read(data), frames(), out / "diffusion" / "vqvae", work),
        "denoiser": lambda: train_denoiser(TrainingPhotos.read(data), frames(), out / "diffusion", work),
        "base": lambda: train_base_on_shards(data, out, work),
        "chains": lambda: compare_chains(out, work),
        "adapters": lambda: train_adapters(data, out, work),
        "scores": lambda: score(data, out, work),
    }
    for name in args.stages:
        print(f"== {name}", flush=True)
        torch.manual_seed(0)
        stages[name]()


if __name__ == "__main__":
    main()
