"""Work on a GPU, recorded once as a CUDA graph."""

from collections.abc import Callable

import torch


class Graph:
    """Runs `launch` directly the first time, since no kernel can be compiled during a capture; then replays it."""

    def __init__(self, launch: Callable[[], object]) -> None:
        self._launch = launch  # Also keeps alive the tensors whose addresses the graph holds.
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, times: int) -> None:
        for _ in range(times):
            if self._graph is None:
                self._launch()
                self._graph = self._capture()
            else:
                self._graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        torch.cuda.empty_cache()  # Nothing else gives back the memory of graphs that have been dropped.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The first capture makes tensors that the process's later ones change, in inference mode or not.
            with torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")  # Other threads may go on using CUDA.
            try:
                self._launch()
            finally:
                graph.capture_end()
        return graph
