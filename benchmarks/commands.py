"""Time and peak memory of the commands, start-up included, on some pictures and on ten times as many."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from skimage import data

from cov_engine.bench.report import table


def write_pairs(folder, count):
    photo = Image.fromarray(data.coffee())
    for side, dim in (("sources", 6), ("targets", 1)):
        (folder / side).mkdir(parents=True)
        for index in range(count):
            photo.rotate(index).point(lambda level, dim=dim: level // dim).save(folder / side / f"{index}.jpg")


def measure(*arguments):
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "cov_engine", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{arguments[0]} failed")
    return (
        f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    counts = (1, count := parser.parse_args().count, 10 * count)
    rows = {"predict": [], "eval": [], "prepare": []}
    for count in counts:
        with tempfile.TemporaryDirectory() as name:
            write_pairs(folder := Path(name), count)
            for command, row in rows.items():
                given = [folder / "sources"] if command == "predict" else [folder]
                more = ["--steps", 10] if command == "prepare" else []
                row.append(measure(command, *given, *more, "--task", "low_light", "--out", folder / command))
    print(
        table(("command", *(f"{count} at 600x400" for count in counts)), [[name, *row] for name, row in rows.items()])
    )


if __name__ == "__main__":
    main()
