"""TensorRT 10 and 11, through their own API. Most of its calls report failure by their result alone."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from cov_kernels.graph import Graph
from torch import Tensor

from ..checks import require
from ..files import replacing
from .engines import engine_path
from .session import Profile, Session

log = logging.getLogger(__name__)

T = TypeVar("T")


def import_tensorrt(device: torch.device) -> Any:
    if device.type != "cuda":
        raise ValueError(f"TensorRT needs an NVIDIA GPU, and the device is {device}")
    trt = require("tensorrt", "tensorrt")
    if int(trt.__version__.split(".")[0]) < 10:
        raise ValueError(f"TensorRT {trt.__version__} is older than 10; run `pip install 'cov-engine[tensorrt]'`")
    return trt


def _checked(result: T | None, action: str) -> T:
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}; its log on standard error says why")
    return result


def _build(trt: Any, logger: Any, graph: Path, profiles: Sequence[Profile]) -> Any:
    builder = trt.Builder(logger)
    # The precision is then the graph's own. Version 11 has no other kind of network.
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = _checked(builder.create_network(typed), "create a network")
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ValueError(f"TensorRT cannot read {graph}: {causes}")
    config = _checked(builder.create_builder_config(), "create a configuration")
    config.clear_flag(trt.BuilderFlag.TF32)
    for each in profiles:
        profile = _checked(builder.create_optimization_profile(), "create a profile")
        for name in each.most:
            profile.set_shape(name, each.least[name], each.usual[name], each.most[name])
        _checked(config.add_optimization_profile(profile) >= 0, "add a profile")
    return _checked(builder.build_serialized_network(network, config), f"build an engine from {graph}")


class TrtSession(Session):
    """A call with the same shapes and addresses as the one before is replayed as a CUDA graph."""

    def __init__(self, graph: Path, device: torch.device, profiles: Sequence[Profile]) -> None:
        trt = import_tensorrt(device)
        super().__init__(device)
        self._logger = trt.Logger(trt.Logger.WARNING)  # It and the runtime must outlive the engine.
        self._runtime, path = trt.Runtime(self._logger), engine_path(graph, profiles, device, trt.__version__)
        self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes()) if path.exists() else None
        if self._engine is None:
            log.warning("building a TensorRT engine for %s, which takes minutes; it will be kept in %s", graph, path)
            built = _build(trt, self._logger, graph, profiles)
            self._engine = _checked(self._runtime.deserialize_cuda_engine(built), "load the engine that it built")
            with replacing(path) as partial:
                partial.write_bytes(memoryview(built))

        self._contexts = []
        for index, profile in enumerate(profiles):
            context = _checked(self._engine.create_execution_context(), "create an execution context")
            _checked(context.set_optimization_profile_async(index, self._handle()), "select a profile")
            self._contexts.append((profile, context))
        self._bound: dict[str, tuple] = {}
        self._replay: Graph | None = None

    def _handle(self) -> int:
        return 0 if self.stream is None else self.stream.cuda_stream

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        bound = {name: (tuple(tensor.shape), tensor.data_ptr()) for name, tensor in {**inputs, **outputs}.items()}
        if bound == self._bound and self._replay:
            self._replay(1)
            return
        self._bound, self._replay = {}, None  # A graph is void once its context has other shapes.
        shapes = {name: bound[name][0] for name in inputs}
        context = next((context for profile, context in self._contexts if profile.holds(shapes)), None)
        if context is None:
            raise ValueError(f"the engine was not built for inputs as large as {next(iter(shapes.items()))}")
        for name, (shape, address) in bound.items():
            if name in inputs:
                _checked(context.set_input_shape(name, shape), f"give {name} the shape {shape}")
            _checked(context.set_tensor_address(name, address), f"bind {name}")
        _checked(context.execute_async_v3(self._handle()), "run the engine")
        if self.stream is not None:
            self._bound = bound
            self._replay = Graph(
                lambda: _checked(context.execute_async_v3(torch.cuda.current_stream().cuda_stream), "run the engine")
            )
