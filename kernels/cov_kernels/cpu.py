"""The C++ kernels behind the operators' signatures."""

import contextlib
import copy
import math
import mmap
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _cpu  # type: ignore[attr-defined]
from .cpu_quota import cpu_quota
from .layouts import PAGE, Cache, Norm, Posterior, Weight
from .operators import Operators, Replay

HUGE_PAGE = 2 << 20


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros on huge pages where the system has them: streaming weights through 4 KB pages misses the TLB."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size // HUGE_PAGE * HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)


def _buffers(value: Any) -> Any:
    """The same memory as NumPy arrays, which the extension takes in place of tensors."""
    if isinstance(value, Weight):
        return _buffers(value.data), _buffers(value.bias), value.outputs, value.gated, value.format
    if isinstance(value, list):
        return [_buffers(item) for item in value]
    if isinstance(value, Cache):
        return _buffers(value.keys.mT), _buffers(value.values), _buffers(value.table)
    if isinstance(value, Tensor) and value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(np.uint16)
    if isinstance(value, Tensor):
        return (value.view(torch.int8) if value.dtype == torch.float8_e4m3fn else value).numpy()
    return value


class CpuOperators(Operators):
    """Float32 activations over float, int8 or int4 weights."""

    name = "cpu"
    formats = ("int8", "int4")
    fuses_networks = convolves = quantises_head = True

    def __init__(self, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.instruction_set = instruction_set or _cpu.instruction_sets()[0]
        self._quota = cpu_quota()
        self._recording: Any = None

    def threads(self) -> int:
        """As many as torch has now, within the affinity mask and the container's limit."""
        return min(torch.get_num_threads(), _cpu.processors(), self._quota or _cpu.processors())

    def pack(
        self,
        matrices: Sequence[Tensor],
        bias: Tensor | None = None,
        gated: bool = False,
        format: str | None = None,
        gains: Tensor | None = None,
    ) -> Weight:
        if bias is not None:
            bias = self.pack([bias.float()[:, None]], gated=gated).data.flatten()
        outputs = sum(map(len, matrices)) // (1 + gated)
        shape = _cpu.packed_shape(outputs, matrices[0].shape[1], gated, format)
        data = zeros(shape, torch.uint8 if format else matrices[0].dtype)
        self._call("pack", [matrix.detach().contiguous() for matrix in matrices], gated, format, gains, data)
        return Weight(data, bias, outputs, gated, format)

    def new_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        # Keys lie transposed, so that scores are the same matrix kernel as everything else.
        # A head's pages lie end to end, so that a sequence whose pages are in order is one stream.
        keys, values = zeros((2, heads, pages, PAGE, head_size), dtype).transpose(1, 2)
        return keys.view(pages, heads, head_size, PAGE).mT, values

    def run(self, steps: Callable[[Operators], None]) -> None:
        self.capture(steps)(1)

    def capture(self, steps: Callable[[Operators], None]) -> Replay:
        recorder = copy.copy(self)
        program = recorder._recording = _cpu.Program(self.instruction_set, self.threads())
        steps(recorder)
        return partial(self._run, program)

    def _run(self, program: Any, times: int) -> None:
        # Only the main thread handles signals, so no other need stop for the GIL.
        program.run(times, self.threads(), threading.current_thread() is threading.main_thread())

    def _call(self, operator: str, *arguments: Any) -> None:
        program = self._recording or _cpu.Program(self.instruction_set, self.threads())
        getattr(program, operator)(*map(_buffers, arguments))
        if not self._recording:
            self._run(program, 1)

    def accept(self, drawn: Tensor, tokens: Tensor, positions: Tensor, ends: Tensor, frame: int) -> None:
        self._call("accept", drawn, tokens, positions, ends, frame)

    def add_bias(self, x: Tensor, skip: Tensor | None, bias: Tensor) -> None:
        self._call("add_bias", x.view(-1, x.shape[-1]), None if skip is None else skip.view(-1, skip.shape[-1]), bias)

    def attention(self, qkv: Tensor, positions: Tensor, cache: Cache, out: Tensor) -> None:
        self._call("attention", qkv, positions, cache, out)

    def convolve(self, x: Tensor, filters: Weight, bias: Tensor | None, out: Tensor) -> None:
        self._call("convolve", x, filters, bias, out)

    def ddim_step(
        self,
        sample: Tensor,
        prediction: Tensor,
        scales: tuple[float, float],
        out: Tensor,
        posterior: Posterior | None = None,
    ) -> None:
        mixing = (posterior.noise.view(-1), *posterior.scales) if posterior else (None, 0, 0, 0)
        self._call("ddim_step", sample.view(-1), prediction.float().view(-1), *scales, out.view(-1), *mixing)

    def embed(self, tokens: Tensor, positions: Tensor, table: Weight, out: Tensor) -> None:
        self._call("embed", tokens, positions, table, out)

    def group_norm(self, x: Tensor, shift: Tensor | None, norm: Norm, silu: bool, out: Tensor) -> None:
        self._call("group_norm", x, shift, norm.weight, norm.bias, norm.eps, norm.groups, silu, out)

    def linear(self, x: Tensor, weight: Weight, out: Tensor, prefill: bool = False) -> None:
        self._call("linear", x, weight, out, prefill)

    def nearest_code(self, vectors: Tensor, codebook: Weight, out: Tensor) -> None:
        self._call("nearest_code", vectors, codebook, out)

    def rms_norm(self, update: Tensor | None, residual: Tensor, scale: Tensor, eps: float, out: Tensor) -> None:
        self._call("rms_norm", update, residual, scale, eps, out)

    def rope_cache(self, qkv: Tensor, positions: Tensor, rotation: Tensor, cache: Cache) -> None:
        self._call("rope_cache", qkv, positions, rotation, cache)

    def sample(
        self, logits: Tensor, num_codes: int, positions: Tensor, seeds: Tensor, settings: Tensor, out: Tensor
    ) -> None:
        self._call("sample", logits, num_codes, positions, seeds, settings, out)

    def slerp(self, start: Tensor, end: Tensor, fractions: Tensor, out: Tensor) -> None:
        self._call("slerp", start, end, fractions, out)
