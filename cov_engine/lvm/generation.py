"""The generation loop. A pass draws and accepts tokens on the device; the host only looks between bursts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from cov_kernels import PAGE, Operators
from torch import Tensor

from ..checks import non_finite_error
from ..spans import span
from .cache import KVCache, common_length, plan_pages
from .config import FRAME
from .memory import free_bytes, largest_batch
from .model import Model
from .sampling import Sampling
from .window import MOST_ROWS, PASS_ROWS, WindowTuner

Progress = Callable[[int], object]  # Told how many more units of work are done.


@dataclass(frozen=True)
class Generation:
    tokens: Tensor  # [batch, new tokens], on the CPU.
    passes: int
    prefill_seconds: float
    decode_seconds: float


def _extent(prompt: Tensor, count: int) -> tuple[int, int]:
    """The positions that a sequence needs, with the last window's overhang, and how many the batch has in common."""
    return prompt.shape[1] + count + MOST_ROWS - 1, common_length(prompt, prompt[0, :-1])


class _Batch:
    """The state of a number of sequences at fixed addresses, and the passes recorded over it."""

    def __init__(self, model: Model, cache: KVCache, size: int, num_codes: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, *shape, dtype=dtype, device=model.ops.device)

        self.tokens, self.table = zeros(cache.row_pages * PAGE), zeros(cache.row_pages)
        self.positions, self.ends = zeros(), zeros()
        self.seeds, self.settings = zeros(dtype=torch.int64), zeros(3, dtype=torch.float32)
        self.shared = zeros()[:1]
        self._sequences = cache.sequences(self.tokens, self.positions, self.table, self.shared if size > 1 else None)
        self._model, self._num_codes = model, num_codes
        self.passes: dict[int, Callable[[int], None]] = {}

    def record(self, width: int) -> None:
        # The closure names no `self`: a cycle would keep a dropped cache alive until the collector runs.
        model, sequences, num_codes = self._model, self._sequences, self._num_codes
        seeds, settings, ends = self.seeds, self.settings, self.ends
        rows = len(ends) * width
        activations, drawn = model.activations(rows), ends.new_empty(rows)
        logits = settings.new_empty(rows, model.config.vocabulary)

        def one_pass(ops: Operators) -> None:
            model.forward(ops, sequences, activations, logits)
            ops.sample(logits, num_codes, sequences.positions, seeds, settings, drawn)
            ops.accept(drawn, sequences.tokens, sequences.positions, ends, FRAME)

        self.passes[width] = model.capture(one_pass)


class Generator:
    """Owns the cache and the recorded passes of one model. Not safe to share between threads."""

    def __init__(self, model: Model, num_codes: int) -> None:
        self.model, self._num_codes = model, num_codes
        self._cache: KVCache | None = None
        self._batches: dict[int, _Batch] = {}
        self._tuners: dict[int, WindowTuner] = {}

    def clear(self) -> None:
        self._cache, self._batches = None, {}

    def logits(self, tokens: Tensor) -> Tensor:
        table = plan_pages(self.model, 1, tokens.shape[1], 0)
        cache = self._cache_for(table)
        cache.held = cache.held[:0]
        shape = (*tokens.shape, self.model.config.vocabulary)
        with torch.inference_mode(False):  # So that the caller may change the result in place.
            logits = torch.empty(shape, dtype=torch.float32, device=self.model.ops.device)
        for row, out in zip(tokens, logits, strict=True):
            cache.fill(row[None], table, 0, out)
        return logits

    def generate(
        self, prompt: Tensor, count: int, samplings: Sequence[Sampling], window: int | None, progress: Progress | None
    ) -> Generation:
        """In as few equal parts as memory allows."""
        length, shared = _extent(prompt, count)
        size, held = len(prompt), self._cache.pages if self._cache else 0
        if size > 1 and int(plan_pages(self.model, size, length, shared).max()) >= held:
            free = free_bytes(self.model.ops.device) + held * PAGE * self.model.position_bytes()
            size = largest_batch(self.model, length, shared, free)
        size = min(size, self.model.most_batch)
        parts = [
            self._generate(prompt[rows], count, [samplings[row] for row in rows], window, progress)
            for rows in torch.arange(len(prompt)).tensor_split(-(-len(prompt) // size))
        ]
        return Generation(
            torch.cat([part.tokens for part in parts]),
            sum(part.passes for part in parts),
            sum(part.prefill_seconds for part in parts),
            sum(part.decode_seconds for part in parts),
        )

    def _generate(
        self, prompt: Tensor, count: int, samplings: Sequence[Sampling], window: int | None, progress: Progress | None
    ) -> Generation:
        started, device = time.perf_counter(), self.model.ops.device
        with span("prefill", device):
            batch = self._start(prompt, count, samplings)
            positions = batch.positions.cpu().clone()  # Waits for the device.
        prefilled = time.perf_counter()

        end, passes = prompt.shape[1] + count, 0
        tuner = self._tuners.setdefault(len(prompt), WindowTuner(len(prompt), PASS_ROWS[device.type]))
        tuner.begin()
        while left := end - 1 - int(positions.min()):
            width, most = tuner.plan(window)
            compiles = width not in batch.passes and device.type == "cuda"
            if width not in batch.passes:
                batch.record(width)
            # No sequence can finish in fewer passes than this, so none of them is wasted.
            burst = 1 if compiles else min(most, -(-left // width))
            before, clock = positions, time.perf_counter()
            with span("generate", device):
                batch.passes[width](burst)
                positions = batch.positions.cpu().clone()
            passes += burst
            if not compiles:
                gains = (positions - before)[before < end - 1]
                tuner.observe(width, burst, time.perf_counter() - clock, float(gains.float().mean()))
            if progress:
                progress(int((positions - before).sum()))

        tokens = batch.tokens[:, prompt.shape[1] : end].cpu().long()
        if (tokens < 0).any():
            self.clear()
            raise non_finite_error("the decoder's output")
        return Generation(tokens, passes, prefilled - started, time.perf_counter() - prefilled)

    def _start(self, prompt: Tensor, count: int, samplings: Sequence[Sampling]) -> _Batch:
        """Prefill all but the prompt's last token, which is the first row of the first pass."""
        size, length = prompt.shape
        needed, shared = _extent(prompt, count)
        table = plan_pages(self.model, size, needed, shared)
        cache = self._cache_for(table)
        cache.prefill(prompt[:, :-1], table, shared)

        if size not in self._batches:
            self._batches[size] = _Batch(self.model, cache, size, self._num_codes)
        batch = self._batches[size]
        last_frame = prompt[:, -FRAME:]
        guesses = last_frame.repeat(1, -(-count // last_frame.shape[1]))[:, :count]
        batch.tokens[:, : length + count] = torch.cat([prompt, guesses], 1)
        batch.table[:, : table.shape[1]] = table
        batch.shared.fill_(shared // PAGE)
        batch.positions.fill_(length - 1)
        batch.ends.fill_(length + count)
        batch.seeds.copy_(torch.tensor([each.signed_seed() for each in samplings]))
        batch.settings.copy_(torch.tensor([each.settings() for each in samplings], dtype=torch.float32))
        return batch

    def _cache_for(self, table: Tensor) -> KVCache:
        """The cache, replaced by a larger one if `table` does not fit in it."""
        pages, row_pages = int(table.max()) + 1, table.shape[1]
        if self._cache and pages <= self._cache.pages and row_pages <= self._cache.row_pages:
            return self._cache
        if self._cache:
            pages, row_pages = max(pages, self._cache.pages), max(row_pages, self._cache.row_pages)
        self.clear()
        self._cache = KVCache(self.model, pages, row_pages)
        return self._cache
