"""Pairs to diffusion chains to code shards."""

import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ..chain_maker import ChainMaker, Pair
from ..checks import check_int
from ..diffusion.settings import ChainSettings
from ..reading import read_ahead
from ..tasks import get_task
from ..tasks.datasets import Dataset, Item
from .shards import Manifest, ShardWriter, describe_tokenizer

SHARD_PIXELS = 16 * 512 * 512  # Of the sources in a shard: the work that a kill can cost.
SMALLEST_CROP = 0.55


@dataclass(frozen=True)
class Prepared:
    added: int
    found_done: int
    skipped: dict[str, str]


def prepare(
    maker: ChainMaker, task: str, dataset: Dataset, out: Path, settings: ChainSettings, crops: int = 1
) -> Prepared:
    """Add every item that `out` lacks. Each gives `crops` chains: the whole picture, then random parts of it."""
    drawer, crops, tokenizer = get_task(task), check_int("crops", crops, 1, 1000), maker.tokenizer
    diffusion = maker.interpolator.networks if settings.needs_diffusion else None
    size = max(tokenizer.preprocess.size, diffusion.preprocess.size if diffusion else (0, 0))
    denoiser = diffusion.fingerprint if diffusion else None
    manifest = Manifest(
        task, denoiser=denoiser, chains=settings, data=dataset.name, crops=crops, **describe_tokenizer(tokenizer)
    )

    def load(item: Item) -> list[Pair]:
        pair = drawer.load(item)
        rng = np.random.default_rng(zlib.crc32(item.name.encode(errors="replace")))  # The same crops after a resume.
        left, top, right, bottom = whole = tokenizer.preprocess.seen_box(pair.source.size)
        boxes = [whole]
        for _ in range(crops - 1):
            width, height = np.ceil(np.array([right - left, bottom - top]) * rng.uniform(SMALLEST_CROP, 1)).astype(int)
            x, y = (int(rng.integers(room + 1)) for room in (pair.source.width - width, pair.source.height - height))
            boxes.append((x, y, x + int(width), y + int(height)))
        return [(view.source, view.target) for view in (pair.view(box, size) for box in boxes)]

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another `prepare` is writing to {out}") from None
    with lock:
        writer, skipped, added = ShardWriter(out, manifest), dict(dataset.skipped), 0
        todo = [item for item in dataset.items if item.name not in writer.done]
        per_shard = max(1, min(64, SHARD_PIXELS // (size[0] * size[1])) // crops)
        encode_batch = tokenizer.preprocess.batch_size(tokenizer.codebook.device)
        loaded = iter(tqdm(read_ahead(todo, load, skipped, per_shard), "prepare", len(todo), unit="pair", disable=None))
        while group := list(islice(loaded, per_shard)):
            chains = maker.build([pair for _, pairs in group for pair in pairs], settings)
            writer.write([item.name for item, _ in group], maker.encode(chains, encode_batch))
            added += len(group)
    return Prepared(added, len(dataset.items) - len(todo), skipped)
