"""Each contestant in a process of its own, so that its memory and its global settings are its own too."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import torch

from ..checks import first_line
from .measurement import Measurement

# It prepares, yields None, and then yields measurements.
Job = Callable[[], Iterator[Measurement | None]]


def _serve(job: Job, device: torch.device, pipe: Connection) -> None:
    sys.stdout = sys.stderr  # Standard output is the report's.
    torch.manual_seed(0)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        for measurement in job():
            pipe.send(measurement)
            if measurement is None:
                pipe.recv()
    except Exception as error:  # A peer that cannot compile, or a model that does not fit, must not end the run.
        pipe.send(f"{type(error).__name__}: {first_line(error)}")
    else:
        pipe.send(None)


class Worker:
    """Starts preparing at once, beside the others. It measures only when told to, and so alone."""

    def __init__(self, job: Job, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, device, theirs))
        self._process.start()
        theirs.close()
        self.failure: str | None = None

    def _next(self) -> Measurement | None:
        try:
            message = self._pipe.recv()
        except EOFError:
            message = "its process was killed; it may have run out of memory"
        if isinstance(message, str):
            self.failure = message
            return None
        return message

    def wait_until_ready(self) -> None:
        self._next()

    def measure(self) -> Iterator[Measurement]:
        if not self.failure:
            self._pipe.send("go")
            yield from iter(self._next, None)
        self._process.join(30)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
