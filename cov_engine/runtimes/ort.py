"""ONNX Runtime, with its CPU, CUDA or TensorRT provider."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import first_line, require
from .engines import engine_path
from .session import Profile, Session, Shapes

TYPES = {torch.float32: np.float32, torch.float16: np.float16, torch.int32: np.int32, torch.int64: np.int64}


def import_onnxruntime(device: torch.device, tensorrt: bool) -> Any:
    """Raises unless the provider was compiled in, which does not yet mean that it loads."""
    if tensorrt and device.type != "cuda":
        raise ValueError(f"the TensorRT provider needs an NVIDIA GPU, and the device is {device}")
    runtime = require("onnxruntime", "onnx-gpu" if device.type == "cuda" else "onnx")
    wanted = "TensorrtExecutionProvider" if tensorrt else f"{device.type.upper()}ExecutionProvider"
    if wanted not in runtime.get_available_providers():
        raise ValueError(
            f"this ONNX Runtime has no {wanted}; run `pip uninstall onnxruntime onnxruntime-gpu`, "
            "then `pip install 'cov-engine[onnx-gpu]'`"
        )
    return runtime


def _listed(shapes: Shapes) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())


class OrtSession(Session):
    def __init__(self, graph: Path, device: torch.device, profiles: Sequence[Profile], tensorrt: bool = False) -> None:
        runtime = import_onnxruntime(device, tensorrt)
        super().__init__(device)
        providers: list[tuple[str, dict]] = [("CPUExecutionProvider", {})]
        if self.stream is not None:
            runtime.preload_dlls()
            place = {"device_id": device.index, "user_compute_stream": str(self.stream.cuda_stream)}
            providers.insert(0, ("CUDAExecutionProvider", place | {"use_tf32": 0}))
        if tensorrt:
            # It takes one range. Without it, every longer cache would build another engine.
            whole = Profile(profiles[0].least, profiles[0].usual, profiles[-1].most)
            cache = engine_path(graph, [whole], device, f"onnxruntime {runtime.__version__}").with_suffix("")
            cache.mkdir(parents=True, exist_ok=True)
            ranges = {"min": whole.least, "opt": whole.usual, "max": whole.most}
            settings = {f"trt_profile_{end}_shapes": _listed(shapes) for end, shapes in ranges.items()}
            settings |= {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache)}
            providers.insert(0, ("TensorrtExecutionProvider", place | settings))

        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Between calls the cores are torch's.
        options.log_severity_level = 3
        try:
            self._session = runtime.InferenceSession(graph, options, providers, enable_fallback=False)
        except Exception as error:  # Its errors share no other base.
            raise ValueError(f"ONNX Runtime cannot open {graph}: {first_line(error)}") from error
        if (found := self._session.get_providers()[0]) != providers[0][0]:
            raise ValueError(f"{providers[0][0]} did not load, and ONNX Runtime would have used {found}")

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        binding, device = self._session.io_binding(), self.device
        for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                bind(name, device.type, device.index or 0, TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())
        self._session.run_with_iobinding(binding)
