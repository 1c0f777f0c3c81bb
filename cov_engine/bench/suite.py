"""A whole benchmark run."""

import contextlib
import sys
from collections.abc import Mapping
from functools import partial
from statistics import median

import torch
from tqdm.auto import tqdm

from ..devices import Precision
from . import chains, decoding, detection
from .ceilings import Ceilings
from .report import Report, milliseconds
from .settings import Settings
from .workers import Job, Worker


def jobs_of(settings: Settings) -> dict[str, Job]:
    """Peers come first: they hold their memory from the start."""
    peers: dict[str, Job] = {}
    own: dict[str, Job] = {}
    for model in settings.models if {"sentences", "passes"} & set(settings.works) else ():
        if "sentences" in settings.works:
            peers[f"transformers on {model}"] = partial(decoding.transformers, settings, model)
        for weights in settings.precisions:
            precision = Precision(weights, settings.cache_precision)
            own[f"{model} {weights or 'as stored'}"] = partial(decoding.ours, settings, model, precision)
    if "chain" in settings.works:
        peers["diffusers"], own["chain"] = partial(chains.diffusers, settings), partial(chains.ours, settings)
    others = {"operators": chains.operators, "tokenizer": chains.tokenizer, "detector": detection.detector}
    own |= {work: partial(job, settings) for work, job in others.items() if work in settings.works}
    return (peers if settings.peers else {}) | own


def run_jobs(jobs: Mapping[str, Job], device: torch.device) -> Report:
    """All prepare at once, since compiling takes minutes. Then each is timed while nothing else runs."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, job in jobs.items():
            workers[name] = Worker(job, device)
            stack.callback(workers[name].stop)
        for worker in tqdm(workers.values(), "loading and compiling", disable=None, leave=False):
            worker.wait_until_ready()
        ceilings = Ceilings.measure(device)
        torch.cuda.empty_cache()
        measurements = []
        for each in (measurement for worker in workers.values() for measurement in worker.measure()):
            measurements.append(each)
            # At once, so that a run which is stopped has still said something.
            figure = f"{each.engine} {each.precision} {milliseconds(median(each.seconds))} ms"
            print(f"{each.subject}, {each.work}, batch {each.batch}: {figure}", file=sys.stderr)
    return Report(ceilings, measurements, {name: each.failure for name, each in workers.items() if each.failure})
