"""Timing, and what a timing is reported with."""

import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Measurement:
    work: str
    subject: str  # The model, or whatever else the work was done on.
    precision: str
    engine: str
    seconds: list[float]  # Of each repeat, for one sentence or call.
    batch: int = 1
    stages: dict[str, float] = field(default_factory=dict)  # Medians, in the same unit.
    peak_bytes: int | None = None
    bytes_per_second: float | None = None  # The least that generating must read, over the time that it took.
    flops_per_second: float | None = None  # The same for prefill's arithmetic.
    paper: tuple[float, str] | None = None  # Its seconds, and its card.


def clock(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(run: Callable[[], object], device: torch.device, repeats: int, calls: int = 1) -> list[float]:
    """Seconds for one call, over `calls` in a row. The caller warms up."""
    seconds = []
    for _ in range(repeats):
        started = clock(device)
        for _ in range(calls):
            run()
        seconds.append((clock(device) - started) / calls)
    return seconds


def take_peak_bytes(device: torch.device) -> int:
    """A GPU's since the last call; on the CPU the process's, libraries included."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
