"""The `cov-engine` command. Its modules import torch only when they run, so that help and usage errors are instant."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, chain, demo, detect, doctor, evaluate, export, predict, prepare, profile, train

COMMANDS = {
    "demo": demo,
    "predict": predict,
    "chain": chain,
    "prepare": prepare,
    "train": train,
    "eval": evaluate,
    "export": export,
    "bench": bench,
    "profile": profile,
    "detect": detect,
    "doctor": doctor,
}
TRAIN_EXTRA = ("filelock", "peft", "pycocotools", "torchmetrics")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if some files were skipped, or 2 if nothing could be done."""
    parser = argparse.ArgumentParser(
        "cov-engine", description="Chain-of-Vision: draw the frames on the way to an answer."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(arguments)
    try:
        return COMMANDS[args.command].run(args)
    except (ValueError, OSError, FloatingPointError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        message = f"{error.name} is not installed; run `pip install '.[train]'` in the project's folder"
    except KeyboardInterrupt:
        return 130
    print(f"cov-engine {args.command}: {message}", file=sys.stderr)
    return 2


def console() -> int:
    """`main` in a process of its own, where collecting the libraries' millions of lasting objects is time lost."""
    gc.set_threshold(200_000)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # It would report each retry, ahead of our one line.
    return main()
