"""The public face of the LLaMA: loading, argument checks, and one call at a time."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from cov_kernels import Operators, load_operators
from torch import Tensor

from ..checks import check_choice, check_int
from ..devices import Device, Precision, pick_device, running_on
from ..files import PathLike
from ..runtimes.folder import open_part
from ..runtimes.llama import ExportedLlama
from ..source import Source
from ..tuned import open_adapter
from .checkpoint import Checkpoint, RandomWeights, Weights
from .config import SHAPES
from .generation import Generation, Generator, Progress
from .lora import Adapter
from .model import Llama, Model
from .sampling import Sampling
from .window import MOST_ROWS

# A small model stays merged with each of its latest adapters, so that changing between them costs nothing.
KEPT_BYTES, MOST_KEPT = 256 << 20, 8


def check_window(window: int | None) -> int | None:
    return None if window is None else check_int("window", window, 1, MOST_ROWS)


class Decoder:
    """A LLaMA over image codes. Calls from several threads take turns."""

    _base: tuple[Weights, Precision] | None = None  # What adapters are merged into. An export has none.

    def __init__(
        self,
        weights: Weights,
        adapter: Adapter | None,
        ops: Operators,
        precision: Precision,
        num_codes: int | None,
    ) -> None:
        with running_on(ops.device):
            self._adopt(Llama(weights, adapter, ops, precision), adapter, num_codes)
        self._base = weights, precision

    def _adopt(self, model: Model, adapter: Adapter | None, num_codes: int | None) -> None:
        self.config, self.dtype, self._ops = model.config, model.dtype, model.ops
        self.device, self.backend = model.ops.device, model.backend
        self.num_codes = min(model.config.vocabulary, num_codes or model.config.vocabulary)
        self._adapter, self._generators = adapter, {adapter: Generator(model, self.num_codes)}
        self._most_kept = max(1, min(MOST_KEPT, KEPT_BYTES // model.streamed_bytes()))
        self._lock = threading.Lock()

    @property
    def model(self) -> Model:
        with self._lock, running_on(self.device):
            return self._generator().model

    @classmethod
    def from_pretrained(
        cls,
        folder: PathLike,
        lora: PathLike | None = None,
        device: Device = "cpu",
        backend: str = "auto",
        precision: str | None = None,
        num_codes: int | None = 8192,
        cache_precision: str | None = None,
    ) -> "Decoder":
        """Open a checkpoint, merging the peft adapter `lora`, or an export. Ids from `num_codes` up are never drawn."""
        source, formats = Source(folder), Precision(precision, cache_precision)
        num_codes = None if num_codes is None else check_int("num_codes", num_codes, 1)
        ops, export = open_part(source, "decoder", backend, pick_device(device), precision)
        if export:
            if lora is not None or cache_precision is not None:
                raise ValueError(f"{source} is an export, and takes neither lora nor cache_precision")
            decoder = cls.__new__(cls)
            decoder._adopt(ExportedLlama(export, ops), None, num_codes)
            return decoder
        checkpoint = Checkpoint(source)
        adapter = None if lora is None else open_adapter(lora, checkpoint)[1]
        return cls(checkpoint, adapter, ops, formats, num_codes)

    @classmethod
    def random(
        cls,
        shape: str,
        device: Device = "cpu",
        backend: str = "auto",
        precision: str | None = None,
        seed: int = 0,
        cache_precision: str | None = None,
    ) -> "Decoder":
        """Random weights in the shape `lvm-300m`, `lvm-1b` or `lvm-7b`, for timing at `window=1`."""
        config = SHAPES[check_choice("shape", shape, SHAPES)]
        ops = load_operators(backend, pick_device(device))
        return cls(RandomWeights(config, ops.device, seed), None, ops, Precision(precision, cache_precision), 8192)

    def logits(self, tokens: Tensor) -> Tensor:
        """Ids [B, T] to float32 [B, T, vocabulary], on the decoder's device."""
        tokens = self._check_tokens("tokens", tokens, 0)
        with self._lock, running_on(self.device):
            return self._generator().logits(tokens)

    def generate(
        self,
        prompt: Tensor,
        num_tokens: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        window: int | None = None,
    ) -> Tensor:
        """Exactly `num_tokens` more ids for each row of `prompt` [B, T], on the prompt's device."""
        tokens = self.run(prompt, num_tokens, Sampling(temperature, top_k or 0, top_p, seed), window).tokens
        return tokens.to(prompt.device if isinstance(prompt, Tensor) else "cpu", copy=True)

    def run(
        self,
        prompt: Tensor,
        num_tokens: int,
        sampling: Sampling | Sequence[Sampling],
        window: int | None,
        progress: Progress | None = None,
    ) -> Generation:
        """`generate`, with the number of passes and the time taken. Each row may have a sampling of its own."""
        num_tokens, window = check_int("num_tokens", num_tokens, 0), check_window(window)
        prompt = self._check_tokens("prompt", prompt, num_tokens)
        samplings = [sampling] * len(prompt) if isinstance(sampling, Sampling) else sampling
        if not num_tokens:
            return Generation(prompt[:, :0].long(), 0, 0.0, 0.0)
        with self._lock, running_on(self.device):
            return self._generator().generate(prompt, num_tokens, samplings, window, progress)

    def use_adapter(self, adapter: Adapter | None) -> None:
        """Change to another adapter, or to none. From then on a copy of the base weights stays in host memory."""
        with self._lock:
            if adapter is not self._adapter:
                if self._base is None:
                    raise ValueError("an export's adapter is merged for good; export the other one")
                self._base[0].keep_in_memory()
                self._adapter = adapter

    def clear_cache(self) -> None:
        """Free the KV cache, and with it the prompt that the next call could have built on."""
        with self._lock:
            for generator in self._generators.values():
                generator.clear()

    def _generator(self) -> Generator:
        """The current adapter's. It is merged into the untouched base, so that no adapter ever leaves a trace."""
        generator = self._generators.pop(self._adapter, None)
        if generator is None:
            assert self._base is not None
            if len(self._generators) == self._most_kept:
                del self._generators[next(iter(self._generators))]  # First, for there may be room for only one.
            generator = Generator(Llama(self._base[0], self._adapter, self._ops, self._base[1]), self.num_codes)
        self._generators[self._adapter] = generator
        return generator

    def _check_tokens(self, name: str, tokens: Any, more: int) -> Tensor:
        try:
            tokens = torch.as_tensor(tokens)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{name} must be a [batch, length] tensor of ids, not {tokens!r:.60}") from None
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise ValueError(f"{name} must be [batch, length] integers, not {list(tokens.shape)} {tokens.dtype}")
        tokens = tokens.cpu().long()
        if len(outside := tokens[(tokens < 0) | (tokens >= self.config.vocabulary)]):
            raise ValueError(f"{name} holds the id {int(outside[0])}, outside 0 to {self.config.vocabulary - 1}")
        if tokens.shape[1] + more > self.config.max_positions:
            raise ValueError(
                f"{tokens.shape[1]} tokens and {more} new ones exceed the context of {self.config.max_positions}"
            )
        return tokens.int()
