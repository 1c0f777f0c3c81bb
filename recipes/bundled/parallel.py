"""Using every core."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from cov_engine import cli

WORKERS = min(14, os.cpu_count() or 1)


class _Seeded(Dataset):
    def __init__(self, make: Callable[[np.random.Generator, int], Any], seed: int) -> None:
        self._make, self._seed = make, seed

    def __getitem__(self, number: int) -> Any:
        return self._make(np.random.default_rng([self._seed, number]), number)


def seeded(make: Callable[[np.random.Generator, int], Any], count: int, seed: int) -> Iterator[Any]:
    """`make(rng, number)` for each number, in forked processes. What it draws depends on the seed and number alone."""
    batches = DataLoader(
        _Seeded(make, seed),
        64,
        sampler=range(count),
        num_workers=WORKERS,
        collate_fn=list,
        multiprocessing_context="fork",
    )
    return (made for batch in batches for made in batch)


def _command(arguments: list[str]) -> None:
    if cli.main(arguments):
        raise RuntimeError(f"cov-engine {' '.join(arguments)} failed")


def commands(each: Iterable[Iterable[object]]) -> None:
    """Run `cov-engine` commands side by side. With models this small, one alone leaves a GPU idle."""
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        list(pool.map(_command, ([str(argument) for argument in arguments] for arguments in each)))
