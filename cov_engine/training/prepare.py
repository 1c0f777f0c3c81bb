"""Pairs to diffusion chains to code shards."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor
from tqdm.auto import tqdm

from ..chain_maker import ChainMaker, Pair
from ..checks import check_int
from ..cluster import Cluster, Work, spread
from ..diffusion.settings import ChainSettings
from ..reading import read_ahead
from ..tasks import get_task
from ..tasks.datasets import Dataset, Item
from .shards import Manifest, ShardWriter, describe_tokenizer

SHARD_PIXELS = 16 * 512 * 512  # Of the sources in a shard: the work that a kill can cost.
SMALLEST_CROP = 0.55

Shard = tuple[Sequence[str], Tensor]  # The items' names, and their chains' codes.


@dataclass(frozen=True)
class Prepared:
    added: int
    found_done: int
    skipped: dict[str, str]


def _working_size(maker: ChainMaker, settings: ChainSettings) -> tuple[int, int]:
    diffusion = maker.interpolator.networks.preprocess.size if settings.needs_diffusion else (0, 0)
    return max(maker.tokenizer.preprocess.size, diffusion)


def _open_work(open_maker: Callable[[], ChainMaker], manifest: Manifest, per_shard: int) -> Work[Item, Shard]:
    maker, drawer = open_maker(), get_task(manifest.task)
    preprocess, size = maker.tokenizer.preprocess, _working_size(maker, manifest.chains)

    def load(item: Item) -> list[Pair]:
        pair = drawer.load(item)
        rng = np.random.default_rng(zlib.crc32(item.name.encode(errors="replace")))  # The same crops after a resume.
        left, top, right, bottom = whole = preprocess.seen_box(pair.source.size)
        boxes = [whole]
        for _ in range(manifest.crops - 1):
            width, height = np.ceil(np.array([right - left, bottom - top]) * rng.uniform(SMALLEST_CROP, 1)).astype(int)
            x, y = (int(rng.integers(room + 1)) for room in (pair.source.width - width, pair.source.height - height))
            boxes.append((x, y, x + int(width), y + int(height)))
        return [(view.source, view.target) for view in (pair.view(box, size) for box in boxes)]

    def work(items: Sequence[Item], skipped: dict[str, str]) -> Iterator[Shard]:
        # An unreadable item keeps its place, so that the batches, and with them the rounding, are those of any run.
        shard_of = {item.name: index // per_shard for index, item in enumerate(items)}
        loaded = read_ahead(items, load, skipped, per_shard)
        for _, members in groupby(loaded, lambda each: shard_of[each[0].name]):
            names, pairs = zip(*((item.name, pairs) for item, pairs in members), strict=True)
            chains = maker.build([pair for crops in pairs for pair in crops], manifest.chains)
            yield names, maker.encode(chains, preprocess.batch_size(maker.tokenizer.codebook.device))

    return work


def prepare(
    maker: ChainMaker,
    task: str,
    dataset: Dataset,
    out: Path,
    settings: ChainSettings,
    crops: int = 1,
    cluster: tuple[Cluster, Callable[[], ChainMaker]] | None = None,
) -> Prepared:
    """Add every item that `out` lacks. Each gives `crops` chains: the whole picture, then random parts of it.

    With a cluster, and how its workers open their makers, `maker` only describes the shards.
    """
    get_task(task)
    denoiser = maker.interpolator.networks.fingerprint if settings.needs_diffusion else None
    described: dict = describe_tokenizer(maker.tokenizer) | {"crops": check_int("crops", crops, 1, 1000)}
    manifest = Manifest(task, denoiser=denoiser, chains=settings, data=dataset.name, **described)
    per_shard = max(1, min(64, SHARD_PIXELS // math.prod(_working_size(maker, settings))) // crops)
    place, open_maker = cluster or (None, lambda: maker)

    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another `prepare` is writing to {out}") from None
    with lock:
        writer, skipped, added = ShardWriter(out, manifest), dict(dataset.skipped), 0
        todo = [item for item in dataset.items if item.name not in writer.done]
        with tqdm(desc="prepare", total=len(todo), unit="pair", disable=None) as bar:
            for names, codes in spread(
                partial(_open_work, open_maker, manifest, per_shard), todo, skipped, per_shard, place
            ):
                writer.write(names, codes)
                added += len(names)
                bar.update(len(names))
    return Prepared(added, len(dataset.items) - len(todo), skipped)
