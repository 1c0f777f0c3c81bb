"""The bundled model through `Pipeline`, on real dark photos: latency, batches and tokens a pass."""

import argparse
import statistics
import time
from pathlib import Path

from cov_engine import Pipeline, load_image
from cov_engine.images import list_images


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of dark photos; the first 16 are used")
    photos = [load_image(path) for path in list_images(parser.parse_args().photos)[:16]]
    pipe = Pipeline.from_pretrained()
    pipe(photos[-1], "low_light")
    for batch_size, window in ((1, 1), (1, 8), (1, 32), (1, None), (8, None)):
        started = time.perf_counter()
        results = pipe.batch(photos, "low_light", window=window, batch_size=batch_size)
        milliseconds = 1000 * (time.perf_counter() - started) / len(photos)
        rate = statistics.mean(result.tokens.size / result.passes for result in results)
        print(f"batch {batch_size}, window {window}: {milliseconds:.0f} ms a photo, {rate:.1f} tokens a pass")


if __name__ == "__main__":
    main()
