"""Train the bundled model from nothing. Every stage resumes where it stopped."""

import argparse
import logging
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from cov_engine import Tokenizer
from cov_engine.devices import pick_device

from .compare_chains import compare_chains
from .data import TrainingPhotos
from .datasets import write_datasets
from .edge_teacher import edge_pictures, train_teacher, write_taught_edges
from .pictures import picture_pool, task_pairs
from .sources import drawn_data
from .stages import prepare_shards, score, train_adapters, train_base_on_shards
from .train_denoiser import train_denoiser
from .train_tokenizer import PICTURES, train_tokenizer

STAGES = ("datasets", "tokenizer", "denoiser", "edges", "shards", "base", "adapters", "scores", "chains")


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

    photos = cache(partial(TrainingPhotos.read, data))
    teacher = cache(lambda: train_teacher(task_pairs(drawn_data(data, work / "data")[:1])["edge"], work))

    def pool(count: int) -> Tensor:
        edges = edge_pictures(teacher(), photos(), count // 8)
        return torch.cat([edges, picture_pool(photos(), drawn_data(data, work / "data"), count - len(edges))])

    def edges() -> None:
        tokenizer = Tokenizer.from_pretrained(out / "diffusion" / "vqvae", device=pick_device(None))
        write_taught_edges(teacher(), tokenizer, photos(), work / "data")

    stages = {
        "datasets": lambda: write_datasets(photos(), data, work / "data"),
        "tokenizer": lambda: train_tokenizer(pool(PICTURES), teacher(), out / "diffusion" / "vqvae", work),
        "denoiser": lambda: train_denoiser(pool(PICTURES // 8), out / "diffusion", work),
        "edges": edges,
        "shards": lambda: prepare_shards(data, out, work),
        "base": lambda: train_base_on_shards(data, out, work),
        "adapters": lambda: train_adapters(data, out, work),
        "scores": lambda: score(data, out, work),
        "chains": lambda: compare_chains(out, work),
    }
    for name in args.stages:
        print(f"== {name}", flush=True)
        torch.manual_seed(0)
        stages[name]()


if __name__ == "__main__":
    main()
