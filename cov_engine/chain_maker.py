"""From pairs of pictures to chains at the tokenizer's size, and their codes: for prompts and for training alike."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Generic, TypeVar

from PIL import Image
from torch import Tensor

from .devices import Device, Precision, pick_device
from .diffusion.chain import Chain
from .diffusion.interpolator import Interpolator, blend_in_rgb
from .diffusion.settings import ChainSettings
from .lvm.config import FRAME
from .parts import Backends, Parts, backend_of
from .runtimes.folder import find_export
from .source import Source

Pair = tuple[Image.Image, Image.Image]

T = TypeVar("T")

KEPT_CHAINS = 32


class _Kept(Generic[T]):
    """The latest things made from pictures. One is made at a time, and meanwhile the others can be fetched."""

    def __init__(self) -> None:
        self._made: OrderedDict[Hashable, T] = OrderedDict()
        self._guard, self._making = threading.Lock(), threading.Lock()

    def get(self, images: Sequence[Image.Image], settings: Hashable, make: Callable[[], T]) -> T:
        digest = hashlib.sha256()
        for image in images:
            digest.update(repr(image.size).encode() + image.tobytes())
        key = digest.digest(), settings
        if (made := self._fetch(key)) is not None:
            return made
        with self._making:
            if (made := self._fetch(key)) is not None:  # Another thread made it while this one waited.
                return made
            made = make()
            with self._guard:
                self._made[key] = made
                if len(self._made) > KEPT_CHAINS:
                    self._made.popitem(last=False)
            return made

    def _fetch(self, key: Hashable) -> T | None:
        with self._guard:
            if key in self._made:
                self._made.move_to_end(key)
            return self._made.get(key)


class ChainMaker:
    def __init__(
        self, parts: Parts, device: Device = None, backend: Backends = "auto", precision: str | None = None
    ) -> None:
        self._parts, self._device, self._backend = parts, pick_device(device), backend_of("diffusion", backend)
        # Only the decoder is ever quantised, and 16-bit convolutions crawl on most CPUs.
        self._precision = "fp16" if Precision(precision).format else precision
        if self._device.type == "cpu" or find_export(Source(parts.diffusion), "diffusion"):
            self._precision = None
        self.tokenizer = parts.open_tokenizer(self._device, backend_of("tokenizer", backend))
        self._kept, self._codes = _Kept[Chain](), _Kept[Tensor]()

    @cached_property
    def interpolator(self) -> Interpolator:
        """Opened on first use: a task with stored chains never needs it."""
        return Interpolator.from_pretrained(self._parts.diffusion, self._device, self._backend, self._precision)

    def build(self, pairs: Sequence[Pair], settings: ChainSettings, progress: bool = False) -> list[Chain]:
        preprocess, count = self.tokenizer.preprocess, settings.num_intermediates
        ends = [(preprocess.resize(source), preprocess.resize(target)) for source, target in pairs]
        if not settings.needs_diffusion:
            return [blend_in_rgb(source, target, count) for source, target in ends]
        # Diffusion gets the part that the tokenizer sees, so that all the frames of a chain line up.
        seen = [(preprocess.seen(source), preprocess.seen(target)) for source, target in pairs]
        drawn = self.interpolator.batch(seen, count, settings.num_inference_steps, settings.method, progress=progress)
        return [
            Chain([source, *(frame.resize(preprocess.size) for frame in chain.frames[1:-1]), target])
            for (source, target), chain in zip(ends, drawn, strict=True)
        ]

    def kept(self, pair: Pair, settings: ChainSettings, progress: bool = False) -> Chain:
        """The pair's chain, built once for the same pixels and settings. Callers must not change its frames."""
        return self._kept.get(pair, settings, lambda: self.build([pair], settings, progress)[0])

    def codes(self, chain: Chain) -> Tensor:
        """Its frames' codes end to end, found once for the same pixels."""
        return self._codes.get(chain.frames, None, lambda: self.encode([chain]).flatten())

    def encode(self, chains: Sequence[Chain], batch_size: int = 1) -> Tensor:
        """Codes [chains, frames, 256]."""
        frames = [frame for chain in chains for frame in chain.frames]
        return self.tokenizer.encode(frames, batch_size).view(len(chains), -1, FRAME)
