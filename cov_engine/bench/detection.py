"""CLIFF at the size of its paper's Table 4, beside a plain eager transcription."""

from collections.abc import Iterator

from ..cliff.detector import Detector
from ..cliff.timing import contests
from .measurement import Measurement, take_peak_bytes, timed
from .settings import Settings

PAPER_SECONDS = 0.1289


def detector(settings: Settings) -> Iterator[Measurement | None]:
    yield None
    device, precision = settings.device, settings.network_precision
    stages = contests(Detector.random(device, settings.operators, precision))
    for work, stage in (("detect", "whole"), ("diffusion head", "head")):
        for engine, run, kind in (
            ("cov_engine", stages[stage].ours, precision),
            ("PyTorch eager", stages[stage].plain, "fp32"),
        ):
            run()
            take_peak_bytes(device)
            seconds, paper = (
                timed(run, device, settings.repeats),
                PAPER_SECONDS if (stage, engine) == ("whole", "cov_engine") else None,
            )
            yield Measurement(
                work,
                "cliff",
                kind,
                engine,
                seconds,
                peak_bytes=take_peak_bytes(device),
                paper=(paper, "an unnamed card") if paper else None,
            )
