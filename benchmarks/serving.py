"""Mixed calls from many threads, a tenth of them bad: their answers, memory, and rate against `batch`."""

import argparse
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from skimage import data

from cov_engine import Pipeline, load_image

ROUNDS = 20


def give_up(share):
    if share:
        raise TimeoutError


BAD = (
    ({"query": b"no picture"}, ValueError),
    ({"query": "no/such/file.png"}, FileNotFoundError),
    ({"task": "no such task"}, ValueError),
    ({"temperature": -1}, ValueError),
    ({"progress": give_up}, TimeoutError),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--tasks", nargs="+", help="default: all")
    parser.add_argument("--device")
    args = parser.parse_args()
    pipe, rng = Pipeline.from_pretrained(device=args.device), random.Random(0)
    photos = [
        load_image(getattr(data, name)() // dim).resize((320, 240)) for name in ("chelsea", "coffee") for dim in (1, 6)
    ]
    tasks = args.tasks or pipe.tasks
    kinds = list(itertools.product(range(len(photos)), tasks, (0.0, 0.5)))
    alone = {kind: pipe(photos[kind[0]], kind[1], temperature=kind[2]).tokens for kind in kinds}
    pipe.warmup(tasks, batch_sizes=[args.threads])

    def call(kind, bad):
        changes, error = bad or ({}, ())
        try:
            result = pipe(**{"query": photos[kind[0]], "task": kind[1], "temperature": kind[2]} | changes)
        except error:
            return True
        return not bad and np.array_equal(result.tokens, alone[kind])

    right, rates, memory = 0, [], []
    with ThreadPoolExecutor(args.threads) as pool:
        for _ in range(ROUNDS):
            calls = [
                (rng.choice(kinds), None if index % 10 else rng.choice(BAD)) for index in range(args.calls // ROUNDS)
            ]
            started = time.perf_counter()
            right += sum(pool.map(call, *zip(*calls, strict=True)))
            threaded = sum(not bad for _, bad in calls) / (time.perf_counter() - started)
            memory.append(psutil.Process().memory_info().rss / 1e6)
            started = time.perf_counter()  # The same mix, sorted into batches by the caller.
            for task, temperature in itertools.product(tasks, (0.0, 0.5)):
                pipe.batch(photos, task, temperature=temperature)
            rates.append((threaded, len(kinds) / (time.perf_counter() - started)))
    threaded, batched = np.median(rates, 0)
    print(f"{right} of {args.calls // ROUNDS * ROUNDS} calls from {args.threads} threads ended as they should")
    ratio = np.median(np.divide(*zip(*rates, strict=True)))
    print(f"{threaded:.1f} answers a second; `batch` gives {batched:.1f}; median ratio {ratio:.2f}")
    print("resident MB after each twentieth:", *(f"{each:.0f}" for each in memory))


if __name__ == "__main__":
    main()
