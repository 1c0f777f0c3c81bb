"""Window decoding on the bundled model: tokens a pass, and the default window against `window=1`, for each task."""

import argparse
import statistics
from pathlib import Path

import numpy as np
from PIL import Image

from cov_engine import Pipeline
from cov_engine.bench.report import table
from cov_engine.images import list_images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photos that the model has not seen")
    parser.add_argument("--dark", type=Path, help="another for low light")
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--device")
    args = parser.parse_args()
    pipe, rows = Pipeline.from_pretrained(device=args.device), []
    for task in pipe.tasks:
        files = list_images(args.dark if task == "low_light" and args.dark else args.photos)[: args.count]
        queries = [Image.open(path).convert("L" if task == "colorization" else "RGB") for path in files]
        pipe.warmup(task)
        # In turns, so that a slow spell of the machine falls on all three.
        runs = list(
            zip(*([pipe(query, task, window=window) for window in (1, 32, None)] for query in queries), strict=True)
        )
        plain, _, default = (statistics.median(result.timings["generate"] for result in run) for run in runs)
        same = sum(
            np.array_equal(a.tokens, b.tokens) and np.array_equal(a.tokens, c.tokens)
            for a, b, c in zip(*runs, strict=True)
        )
        per_pass = sum(result.tokens.size for result in runs[1]) / sum(result.passes for result in runs[1])
        whole = statistics.median(sum(result.timings.values()) for result in runs[2])
        times = (f"{1000 * seconds:.1f}" for seconds in (plain, default, whole))
        rows.append([task, f"{per_pass:.1f}", *times, f"{same} of {len(queries)}"])
    print(
        table(("task", "tokens a pass at 32", "ms at window 1", "ms by default", "ms, whole call", "same tokens"), rows)
    )


if __name__ == "__main__":
    main()
