"""Exports on ONNX Runtime's CPU provider, against transformers and the native backends."""

import json
import shutil
import sys

import diffusers
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from cov_engine import Decoder, Interpolator, Pipeline
from cov_engine.cli import main
from cov_engine.parts import BUNDLED

from .helpers import darken, greedy, llama, photo, pixels, relative_error, require_hub
from .tiny_diffusion import edit_json, stable_diffusion

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

CAT, CUP = photo("chelsea"), photo("coffee")
# All are in the support matrix of TensorRT's ONNX parser (docs/operators.md in onnx/onnx-tensorrt).
TENSORRT_READS = {
    "Add", "ArgMax", "Cast", "Concat", "Conv", "Cos", "Div", "Erf", "Expand", "Gather", "Gemm", "Greater", "Identity",
    "InstanceNormalization", "LayerNormalization", "Less", "MatMul", "Mul", "Pad", "Pow", "Range", "ReduceMean",
    "ReduceSum", "Reshape", "Resize", "Shape", "Sigmoid", "Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub",
    "Tile", "Transpose", "Unsqueeze", "Where",
}  # fmt: skip


def export(out, *arguments):
    assert main(["export", "--out", str(out), *map(str, arguments)]) == 0
    for path in out.glob("*/*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        model = onnx.load(path, load_external_data=False)
        assert {each.version for each in model.opset_import if not each.domain} == {18}
        assert {node.op_type for node in model.graph.node} - TENSORRT_READS <= {"MatMulNBits"}
        assert b"cov_engine/" not in path.read_bytes()
    return out


def assert_same_pictures(found, expected, most=1):
    assert pixels(expected.strip()).std() > 5
    assert np.abs(pixels(found.strip()) - pixels(expected.strip())).max() <= most


@pytest.fixture(scope="module")
def bundled(tmp_path_factory):
    return export(tmp_path_factory.mktemp("bundled"), "--task", "low_light")


@pytest.fixture(scope="module")
def native():
    return Pipeline.from_pretrained(device="cpu", precision="fp32")


def test_the_bundled_model_gives_the_native_tokens_and_pictures(bundled, native):
    pipe, queries = Pipeline.from_pretrained(bundled, device="cpu", backend="onnx"), [darken(CAT), darken(CUP)]
    assert (pipe.backend, pipe.tasks) == ("onnx", ("low_light",))
    options = {"temperature": 0.7, "seed": 3}
    for found, expected in zip(
        pipe.batch(queries, **options), native.batch(queries, "low_light", **options), strict=True
    ):
        assert np.array_equal(found.tokens, expected.tokens)
        assert found.passes < 768 / 2
        assert_same_pictures(found.chain, expected.chain)
    assert_same_pictures(pipe.interpolate(CAT, CUP, 3, 5), native.interpolate(CAT, CUP, 3, 5))


def test_backends_can_be_mixed(bundled, native):
    pipe = Pipeline.from_pretrained(diffusion=bundled, device="cpu", backend={"diffusion": "onnx", "decoder": "cpu"})
    assert_same_pictures(pipe.interpolate(CAT, CUP, 1, 3), native.interpolate(CAT, CUP, 1, 3))
    assert (pipe.backend, pipe._chains.interpolator.backend) == ("cpu", "onnx")


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"num_key_value_heads": 2, "tie_word_embeddings": True, "head_dim": 10},
    ],
    ids=["biases", "grouped and tied"],
)
def test_a_decoder_equals_transformers_for_any_batch_and_window(tmp_path, changes):
    model, tokens = llama(**changes), torch.randint(203, (3, 330))
    model.save_pretrained(tmp_path / "model")
    out = export(tmp_path / "out", "--model", tmp_path / "model", "--parts", "decoder")
    decoder = Decoder.from_pretrained(out, backend="onnx")
    assert relative_error(decoder.logits(tokens), model(tokens).logits) < 2e-5
    tokens[:, :140] = tokens[0, :140]
    expected = greedy(model, tokens[:, :185], 12)
    for rows, window in ((3, 1), (3, 64), (1, 5), (2, None), (1, 1)):  # Each finds the last one's prefix in the cache.
        assert torch.equal(decoder.generate(tokens[:rows, :185], 12, window=window), expected[:rows])
    assert torch.equal(decoder.generate(tokens[:, :1], 3), greedy(model, tokens[:, :1], 3))


def test_a_pass_reads_only_the_pages_in_use_where_they_lie(bundled):
    decoder, seen = Decoder.from_pretrained(bundled), []
    decoder.generate(torch.zeros(2, 1500, dtype=torch.int64), 1)
    run = decoder.model._session.run
    decoder.model._session.run = lambda inputs, outputs: (seen.append(inputs["keys_0"]), run(inputs, outputs))
    decoder.generate(torch.randint(99, (2, 64)), 4, window=1)
    assert [len(keys) for keys in seen[-4:]] == [1, 1, 2, 2]
    assert len({keys.data_ptr() for keys in seen[-4:]}) == 1


@pytest.mark.parametrize(
    ("precision", "tolerance", "share"), [("fp16", 1e-2, 0.55), ("int8", 0.05, 0.3), ("int4", 0.05, 0.2)]
)
def test_smaller_decoders(tmp_path, precision, tolerance, share):
    model, tokens = llama(hidden_size=512, intermediate_size=1000, initializer_range=0.03), torch.randint(203, (1, 70))
    model.half().save_pretrained(tmp_path / "model")
    out = export(tmp_path / "out", "--model", tmp_path / "model", "--parts", "decoder", "--precision", precision)
    expected = Decoder.from_pretrained(tmp_path / "model", backend="torch", precision=precision).logits(tokens)
    assert relative_error(Decoder.from_pretrained(out).logits(tokens), expected) < tolerance
    besides = 2 << 20  # The tables of codes and of angles, and alignment.
    assert (out / "decoder" / "lvm.onnx.data").stat().st_size - besides < share * 4 * model.num_parameters()


def test_real_decoder_weights(tmp_path):
    name, tokens = require_hub("HuggingFaceTB/SmolLM2-135M"), torch.randint(1000, 9000, (1, 70))
    decoder = Decoder.from_pretrained(export(tmp_path, "--model", name, "--parts", "decoder"), num_codes=None)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    assert relative_error(decoder.logits(tokens), model(tokens).logits) < 1e-4
    assert torch.equal(decoder.generate(tokens, 4), greedy(model, tokens, 4))


def test_a_real_pixel_model(tmp_path):
    name = require_hub("google/ddpm-cifar10-32", "model_index.json")
    out = export(tmp_path, "--diffusion", name, "--parts", "diffusion")
    found, expected = (Interpolator.from_pretrained(each, "cpu")(CAT, CUP, 3, 4) for each in (out, name))
    assert_same_pictures(found, expected)
    with pytest.raises(ValueError, match="only its model's own size"):
        Interpolator.from_pretrained(out, "cpu")(CAT, CUP, size=64)


@pytest.mark.parametrize(("real_vae", "precision", "most"), [(True, "fp32", 1), (False, "fp16", 8)])
def test_stable_diffusion(tmp_path, real_vae, precision, most):
    vae = diffusers.AutoencoderKL.from_pretrained(require_hub("stabilityai/sd-vae-ft-mse")) if real_vae else None
    stable_diffusion(tmp_path / "model", vae, "v_prediction")
    out = export(tmp_path / "out", "--diffusion", tmp_path / "model", "--parts", "diffusion", "--precision", precision)
    found, expected = (Interpolator.from_pretrained(each, "cpu")(CAT, CUP, 3, 4) for each in (out, tmp_path / "model"))
    assert_same_pictures(found, expected, most)


@pytest.mark.parametrize("fault", ["interrupted", "wrong"])
def test_a_failed_export_leaves_nothing(tmp_path, monkeypatch, capsys, fault):
    def wrong(self, x, weight):
        if fault == "interrupted":
            raise KeyboardInterrupt
        return self.g("Mul", right(self, x, weight), 1.01)

    from cov_engine.runtimes.llama_graph import _Writer

    right = _Writer._linear
    monkeypatch.setattr(_Writer, "_linear", wrong)
    assert (
        main(["export", "--parts", "decoder", "--out", str(tmp_path / "out")])
        == {"interrupted": 130, "wrong": 2}[fault]
    )
    assert ("differs from its source" in capsys.readouterr().err) == (fault == "wrong")
    assert not list(tmp_path.iterdir())


def test_an_export_replaces_nothing(bundled, capsys):
    assert main(["export", "--out", str(bundled)]) == 2
    assert "is not an empty folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cpu"}, "is an export, which runs on onnx"),
        ({"backend": "tensorrt"}, "TensorRT needs an NVIDIA GPU"),
        ({"backend": "onnx-tensorrt"}, "provider needs an NVIDIA GPU"),
        ({"backend": {"unet": "onnx"}}, "'unet' is not one of: decoder"),
        ({"precision": "int8"}, "was exported in fp32"),
        ({"lora": BUNDLED / "tasks" / "edge"}, "takes neither lora"),
        ({"model": None, "backend": "onnx"}, "runs what `cov-engine export` writes"),
    ],
)
def test_what_an_export_cannot_do_is_refused(bundled, options, message):
    with pytest.raises(ValueError, match=message):
        Pipeline.from_pretrained(**{"model": bundled, "device": "cpu"} | options)


def test_a_later_format_or_a_cut_file_is_named(bundled, tmp_path):
    folder = shutil.copytree(bundled / "decoder", tmp_path / "decoder")
    (folder / "lvm.onnx.data").write_bytes(b"0" * 999)
    with pytest.raises(ValueError, match=r"cannot open .*lvm\.onnx"):
        Decoder.from_pretrained(folder)
    assert json.loads((folder / "export.json").read_text())["version"] == 1
    edit_json(folder / "export.json", version=2)
    with pytest.raises(ValueError, match="format version 2"):
        Decoder.from_pretrained(folder)


def test_a_missing_runtime_gives_the_install_command(bundled, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ValueError, match=r"pip install 'cov-engine\[onnx\]'"):
        Pipeline.from_pretrained(bundled, device="cpu")


def test_a_provider_that_does_not_load_is_an_error(bundled, monkeypatch):
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: ["OtherExecutionProvider"])
    with pytest.raises(ValueError, match="did not load, and ONNX Runtime would have used Other"):
        Decoder.from_pretrained(bundled)


@pytest.mark.parametrize("backend", ["onnx", "onnx-tensorrt", "tensorrt"])
def test_on_a_gpu(bundled, native, backend, tmp_path, monkeypatch):
    from cov_engine.runtimes.folder import survey_runtimes

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if not (state := survey_runtimes(torch.device("cuda:0"))[backend]).works:
        pytest.skip(state.reason)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    pipe, queries = Pipeline.from_pretrained(bundled, device="cuda", backend=backend), [darken(CAT), darken(CUP)]
    for found, expected in zip(pipe.batch(queries), native.batch(queries, "low_light"), strict=True):
        assert np.abs(pixels(found.image) - pixels(expected.image)).mean() < 2
    chains = (pixels(each.interpolate(CAT, CUP, 2, 5).strip()) for each in (pipe, native))
    assert np.abs(np.subtract(*chains)).mean() < 1
