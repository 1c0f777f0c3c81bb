"""The decoder at Table S3's lengths, and transformers on the same weights."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from functools import partial

from ..devices import DTYPES, Precision
from ..lvm.as_transformers import as_transformers
from ..lvm.config import FRAME
from ..lvm.decoder import Decoder
from ..lvm.generation import Generation, Progress
from ..lvm.sampling import Sampling
from .measurement import Measurement, take_peak_bytes, timed
from .models import new_prompts, open_decoder, open_weights
from .sentences import SENTENCES, Sentence
from .settings import Settings

WINDOWS = (1, 8, 32)


class _Warm(Exception):
    """Ends a warm-up once the first passes have been recorded."""


def _stop(_: int) -> None:
    raise _Warm


def _name(decoder: Decoder, precision: Precision) -> str:
    weights = precision.weights or next(name for name, dtype in DTYPES.items() if dtype == decoder.dtype)
    return f"{weights}, {precision.cache} cache" if precision.cache else weights


def _least_work(decoder: Decoder, sentence: Sentence, batch: int) -> tuple[float, float]:
    """The bytes that generating must read, and the arithmetic of prefill's projections."""
    example, model = sentence.prompt - FRAME, decoder.model
    positions = example + batch * (FRAME + sentence.new / 2)
    matrices = sum(math.prod(shape) for name, shape in decoder.config.shapes().items() if "_proj." in name)
    moved = sentence.new * (model.streamed_bytes() + positions * model.position_bytes())
    return moved, 2 * matrices * (example + batch * FRAME)


def ours(settings: Settings, model: str, precision: Precision) -> Iterator[Measurement | None]:
    yield None
    device = settings.device
    decoder = open_decoder(model, device, settings.backend, precision)
    report = partial(Measurement, subject=model, precision=_name(decoder, precision), engine="cov_engine")

    def generations(sentence: Sentence, batch: int, window: int) -> list[Generation]:
        def run(progress: Progress | None = None) -> Generation:
            prompts = new_prompts(sentence, batch, decoder.num_codes)
            return decoder.run(prompts, sentence.new, Sampling(), window, progress)

        decoder.clear_cache()
        take_peak_bytes(device)
        with contextlib.suppress(_Warm):
            run(_stop)
        return [run() for _ in range(settings.repeats)]

    for batch in settings.batches:
        for name in settings.sentences:
            sentence = SENTENCES[name]
            runs = generations(sentence, batch, 1)
            prefill = statistics.median(run.prefill_seconds for run in runs)
            generate = statistics.median(run.decode_seconds for run in runs)
            moved, flops = _least_work(decoder, sentence, batch)
            yield report(
                name,
                seconds=[(run.prefill_seconds + run.decode_seconds) / batch for run in runs],
                batch=batch,
                stages={"prefill": prefill / batch, "generate": generate / batch},
                peak_bytes=take_peak_bytes(device),
                bytes_per_second=moved / generate,
                flops_per_second=flops / prefill,
                paper=(sentence.paper_ms / 1000, "an H20") if model == "lvm-7b" else None,
            )
    for window in WINDOWS if "passes" in settings.works else ():
        runs = generations(Sentence(864, 64, 0), 1, window)  # As far into the context as `plain` is on average.
        yield report(f"pass of {window}", seconds=[run.decode_seconds / run.passes for run in runs])


def transformers(settings: Settings, model: str) -> Iterator[Measurement | None]:
    """`generate` on the first sentence and batch size only, since every shape is another compilation."""
    from transformers import CompileConfig

    device, name, batch = settings.device, settings.sentences[0], settings.batches[0]
    weights, sentence = open_weights(model, device), SENTENCES[name]
    precision = "bf16" if device.type == "cuda" else "fp32"  # Its best: few CPUs multiply 16-bit floats quickly.
    peer = as_transformers(weights, device, DTYPES[precision], DTYPES[precision]).eval()
    compiling = CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    ways: dict[str, dict] = {
        "eager": {"disable_compile": True},
        "compiled": {"cache_implementation": "static", "compile_config": compiling},
    }

    def run(way: str) -> None:
        prompts = new_prompts(sentence, batch, min(8192, weights.config.vocabulary)).to(device)
        peer.generate(prompts, max_new_tokens=sentence.new, do_sample=False, **ways[way]).cpu()

    for way in settings.peers:
        run(way)  # Whole, since cuDNN plans its attention anew for every length.
    yield None
    for way in settings.peers:
        take_peak_bytes(device)
        seconds = [each / batch for each in timed(partial(run, way), device, settings.repeats)]
        yield Measurement(name, model, precision, f"transformers {way}", seconds, batch, {}, take_peak_bytes(device))
