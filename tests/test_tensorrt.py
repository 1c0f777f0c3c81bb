"""Our side of TensorRT's API, against a stand-in that runs on ONNX Runtime's CPU provider.

It shows the order of the calls, the profiles, the engine cache and the handling of failures. It does not show that
TensorRT accepts the graphs: `test_export.py::test_on_a_gpu` does, where TensorRT is installed.
"""

import ctypes
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from cov_engine import Decoder
from cov_engine.cli import main

from .helpers import greedy, llama

onnxruntime = pytest.importorskip("onnxruntime")

TYPES = {"tensor(int32)": np.int32, "tensor(float)": np.float32}
FAILURES = {
    "create_network": None,
    "create_builder_config": None,
    "create_optimization_profile": None,
    "add_optimization_profile": -1,
    "build_serialized_network": None,
    "deserialize_cuda_engine": None,
    "create_execution_context": None,
    "set_optimization_profile_async": False,
    "set_input_shape": False,
    "set_tensor_address": False,
    "execute_async_v3": False,
    "parse_from_file": False,
}


class Context:
    def __init__(self, path, profiles):
        self.session, self.profiles, self.shapes, self.addresses = onnxruntime.InferenceSession(path), profiles, {}, {}

    def set_optimization_profile_async(self, index, stream):
        self.profile = self.profiles[index]
        return True

    def set_input_shape(self, name, shape):
        self.shapes[name], (least, _, most) = shape, self.profile[name]
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        inputs = {each.name: np.empty(self.shapes[each.name], TYPES[each.type]) for each in self.session.get_inputs()}
        for name, array in inputs.items():
            ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
        for each, array in zip(self.session.get_outputs(), self.session.run(None, inputs), strict=True):
            ctypes.memmove(self.addresses[each.name], array.ctypes.data, array.nbytes)
        return True


class StandIn:
    """The module, and also its builder, configuration, parser, runtime and engine."""

    __version__, num_errors, builds = "11.0.0", 1, 0
    NetworkDefinitionCreationFlag, BuilderFlag = SimpleNamespace(STRONGLY_TYPED=1), SimpleNamespace(TF32=0)

    class Logger:
        WARNING = 2

        def __init__(self, severity):
            pass

    def __init__(self):
        self.Builder = self.Runtime = self.OnnxParser = self.create_builder_config = self.clear_flag = lambda *_: self

    def create_network(self, flags):
        self.profiles = []
        return self if flags == 2 else None

    def parse_from_file(self, path):
        self.path = path
        return True

    def get_error(self, index):
        return "an unknown node"

    def create_optimization_profile(self):
        ranges = {}
        return SimpleNamespace(ranges=ranges, set_shape=lambda name, *shapes: ranges.update({name: shapes}))

    def add_optimization_profile(self, profile):
        self.profiles.append(profile.ranges)
        in_order = all((np.diff(shapes, axis=0) >= 0).all() for shapes in profile.ranges.values())
        return len(self.profiles) - 1 if in_order else -1

    def build_serialized_network(self, network, config):
        self.builds += 1
        return pickle.dumps((self.path, self.profiles))

    def deserialize_cuda_engine(self, built):
        self.engine = pickle.loads(built) if built.endswith(pickle.STOP) else None
        return self.engine and self

    def create_execution_context(self):
        return Context(*self.engine)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("exports"), [llama(), llama(initializer_range=0.2)]
    for index, model in enumerate(models):
        model.save_pretrained(folder / f"model{index}")
        arguments = ["--model", folder / f"model{index}", "--parts", "decoder", "--out", folder / str(index)]
        assert main(["export", *map(str, arguments)]) == 0
    return folder, models


@pytest.fixture
def trt(monkeypatch, tmp_path):
    stand_in = StandIn()
    for module in ("trt", "folder"):
        monkeypatch.setattr(f"cov_engine.runtimes.{module}.import_tensorrt", lambda _: stand_in)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return stand_in


def test_every_pass_fits_a_profile(exports, trt):
    (folder, (model, _)), prompt = exports, torch.randint(203, (11, 400))
    decoder = Decoder.from_pretrained(folder / "0", backend="tensorrt")
    assert torch.equal(decoder.generate(prompt, 3, window=64), greedy(model, prompt, 3))
    longest = torch.randint(203, (1, 1022))
    assert torch.equal(decoder.generate(longest, 2, window=1), greedy(model, longest, 2))


def test_an_engine_is_built_again_only_for_other_weights_another_version_or_a_cut_file(exports, trt, tmp_path):
    def builds(name):
        Decoder.from_pretrained(exports[0] / name, backend="tensorrt")
        return trt.builds

    assert [builds("0"), builds("0"), builds("1"), builds("0")] == [1, 1, 2, 2]
    for path in tmp_path.glob("cov_engine/*.engine"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [builds("0"), builds("0")] == [3, 3]
    trt.__version__ = "11.1.0"
    assert builds("0") == 4


@pytest.mark.parametrize("call", FAILURES)
def test_every_failure_is_raised(exports, trt, monkeypatch, call):
    monkeypatch.setattr(Context if hasattr(Context, call) else trt, call, lambda *_: FAILURES[call])
    with pytest.raises((RuntimeError, ValueError), match=r"TensorRT (could not|cannot read .* an unknown node)"):
        Decoder.from_pretrained(exports[0] / "0", backend="tensorrt").generate(torch.ones(1, 2, dtype=torch.int64), 1)
