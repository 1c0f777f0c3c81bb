"""The Triton kernels behind the operators' signatures, and their capture in CUDA graphs."""

from collections.abc import Callable

import torch

from ..operators import Operators, Replay
from .accept import accept
from .attention import attention
from .ddim_step import ddim_step
from .embed import embed
from .linear import linear
from .nearest_code import nearest_code
from .rms_norm import rms_norm
from .rope_cache import rope_cache
from .sample import sample
from .slerp import slerp


class TritonOperators(Operators):
    """Activations and the cache have the weights' type; sums, the residual and logits are float32.

    Kernels launch on the current CUDA device. On CPU tensors they need Triton's interpreter.
    """

    name = "triton"

    accept = staticmethod(accept)
    attention = staticmethod(attention)
    ddim_step = staticmethod(ddim_step)
    embed = staticmethod(embed)
    linear = staticmethod(linear)
    nearest_code = staticmethod(nearest_code)
    rms_norm = staticmethod(rms_norm)
    rope_cache = staticmethod(rope_cache)
    sample = staticmethod(sample)
    slerp = staticmethod(slerp)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def capture(self, steps: Callable[[Operators], None]) -> Replay:
        return _Graph(lambda: steps(self)) if self.device.type == "cuda" else super().capture(steps)


class _Graph:
    """Runs its first pass directly, since kernels cannot be compiled during a capture, and replays the others."""

    def __init__(self, launch: Callable[[], None]) -> None:
        self._launch = launch  # Also keeps alive the tensors whose addresses the graph holds.
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, times: int) -> None:
        for _ in range(times):
            if self._graph is not None:
                self._graph.replay()
                continue
            self._launch()
            graph = torch.cuda.CUDAGraph()
            # Its own stream is on the current device; thread-local mode lets other threads go on using CUDA.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self._launch()
            self._graph = graph
