"""From a batch of queries to their results: encode, generate, decode."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from .lvm.config import FRAME
from .lvm.decoder import Decoder
from .lvm.lora import Adapter
from .lvm.sampling import Sampling
from .lvm.tokenizer import Tokenizer
from .result import Result


@dataclass(frozen=True)
class Query:
    frame: Image.Image  # At the model's size.
    size: tuple[int, int]  # Its own.


@dataclass(frozen=True)
class Drawing:
    """What is to be drawn for any number of queries."""

    prefix: Tensor  # The example chains' codes.
    frames: int
    adapter: Adapter | None
    sampling: Sampling
    window: int | None
    example_seconds: float

    @property
    def kind(self) -> Hashable:
        return self.adapter, len(self.prefix), self.frames, self.window


def draw(
    decoder: Decoder, tokenizer: Tokenizer, work: list[tuple[Query, Drawing]], report: Callable[[float], None]
) -> list[Result]:
    """The drawings are of one kind. Their examples and their sampling may differ."""
    started, first = time.perf_counter(), work[0][1]
    codes = tokenizer.encode([query.frame for query, _ in work])
    prompt = torch.cat([torch.stack([drawing.prefix for _, drawing in work]), codes], 1)
    encoded, count, done = time.perf_counter(), first.frames * FRAME, 0

    def advance(tokens: int) -> None:
        nonlocal done
        done += tokens
        report(done / (count * len(work)))

    decoder.use_adapter(first.adapter)
    drawn = decoder.run(prompt, count, [drawing.sampling for _, drawing in work], first.window, advance)

    generated, tokens = time.perf_counter(), drawn.tokens.view(len(work), -1, FRAME)
    chains = [tokenizer.decode(frames) for frames in tokens]
    timings = {
        "encode": encoded - started,
        "prefill": drawn.prefill_seconds,
        "generate": drawn.decode_seconds,
        "decode": time.perf_counter() - generated,
    }
    return [
        Result(
            tokenizer.preprocess.restore(frames[-1], query.size),
            *(frames, row.numpy().copy(), query.frame, drawn.passes),
            {"examples": drawing.example_seconds, **timings},
        )
        for frames, row, (query, drawing) in zip(chains, tokens, work, strict=True)
    ]
