import json

import pytest
import torch
from cov_kernels.formats import quantise
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cov_engine import Decoder
from cov_engine.devices import DTYPES, Precision
from cov_engine.lvm.balance import balance
from cov_engine.lvm.checkpoint import Checkpoint
from cov_engine.lvm.config import SHAPES
from cov_engine.lvm.sampling import Sampling
from cov_engine.source import Source

from .conftest import operators
from .helpers import greedy, llama, relative_error, require_hub
from .kernels.buffers import stored

NAMES = {dtype: name for name, dtype in DTYPES.items()}

VARIANTS = {
    "lvm": {},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "grouped and tied": {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "odd heads": {"head_dim": 10, "num_key_value_heads": 1, "rope_theta": 500.0, "rms_norm_eps": 1e-2},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = llama(attention_bias=True, num_key_value_heads=2), tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def decoder(saved):
    return Decoder.from_pretrained(saved[1])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_greedy_tokens_equal_transformers(tmp_path, variant, backend):
    model, tokens = llama(**VARIANTS[variant]), torch.randint(203, (2, 330))
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    decoder = Decoder.from_pretrained(tmp_path, backend=backend)
    assert relative_error(decoder.logits(tokens), model(tokens).logits) < 2e-5
    assert torch.equal(decoder.generate(tokens[:, :60], 12), greedy(model, tokens[:, :60], 12))


def test_the_model_runs_on_every_backend_and_precision(saved, ops, dtype):
    model, tokens = saved[0], torch.randint(203, (2, 9))
    decoder = Decoder(Checkpoint(Source(saved[1])), None, ops, Precision(NAMES[dtype]), None)
    tolerance = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}[dtype]
    assert relative_error(decoder.logits(tokens), model(tokens).logits) < tolerance
    if dtype == torch.float32:
        assert torch.equal(decoder.generate(tokens, 5, window=3), greedy(model, tokens, 5))
        expected = Decoder.from_pretrained(saved[1], backend="torch").generate(tokens, 3, 0.9, 20, 0.9, 5, window=1)
        assert torch.equal(decoder.generate(tokens, 3, 0.9, 20, 0.9, 5, window=1), expected)


def test_real_weights_equal_transformers():
    name = require_hub("HuggingFaceTB/SmolLM2-135M")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(name)(
        "The quick brown fox jumps over the lazy dog. " * 8 + "Then", return_tensors="pt"
    ).input_ids
    expected, following = model(tokens).logits, greedy(model, tokens, 12)
    for precision, tolerance in (("fp32", 1e-4), (None, 3e-3)):
        decoder = Decoder.from_pretrained(name, precision=precision, num_codes=None)
        assert relative_error(decoder.logits(tokens), expected) < tolerance
        assert torch.equal(decoder.generate(tokens, 12), following)
    assert decoder.dtype == torch.bfloat16


@pytest.mark.parametrize("shards", [1, 2])
def test_delvm_layout_opens_without_its_remote_code(tmp_path, shards):
    model, tokens = llama(attention_bias=True).half(), torch.randint(203, (1, 20))
    weights = model.state_dict() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    files = {name: f"pytorch_model{f'-{i % 2}' * (shards - 1)}.bin" for i, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: weights[name] for name in weights if files[name] == file}, tmp_path / file)
    if shards > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    config = {"model_type": "internlm", "bias": True, "num_attention_heads": 4, "num_hidden_layers": 2}
    config |= {"intermediate_size": 1, "auto_map": {"AutoModel": "modeling_internlm.InternLMForCausalLM"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "modeling_internlm.py").write_text("raise SystemExit")
    assert Decoder.from_pretrained(tmp_path).dtype == torch.float16
    exact = llama(attention_bias=True)
    exact.load_state_dict(model.state_dict())
    assert (
        relative_error(Decoder.from_pretrained(tmp_path, precision="fp32").logits(tokens), exact(tokens).logits) < 2e-5
    )


def test_no_id_ends_generation_and_spare_ids_are_never_drawn(tmp_path):
    model = llama(eos_token_id=2)
    model.lm_head.weight[3:] *= 30
    model.save_pretrained(tmp_path)
    decoder, prompt = Decoder.from_pretrained(tmp_path, num_codes=3), torch.randint(203, (1, 5))
    assert torch.equal(decoder.generate(prompt, 20), greedy(model, prompt, 20, 3))
    drawn = decoder.generate(prompt, 256, temperature=3)
    assert drawn.shape == (1, 256)
    assert drawn.unique().tolist() == [0, 1, 2]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(0, 300), st.integers(1, 70), st.integers(1, 90)),
    window=st.none() | st.integers(1, 64),
    temperature=st.sampled_from([0, 0.7, 4]),
    seed=st.integers(0, 2**64 - 1),
)
def test_neither_window_nor_batch_nor_earlier_calls_change_the_tokens(saved, decoder, shape, window, temperature, seed):
    batch, shared, own, count = shape
    common = torch.randint(203, (1, 300), generator=torch.Generator().manual_seed(0))[:, :shared]
    prompt = torch.cat([common.expand(batch, -1), torch.randint(203, (batch, own))], 1)
    together, fresh = (
        decoder.generate(prompt, count, temperature, 30, 0.95, seed, window),
        Decoder.from_pretrained(saved[1]),
    )
    for row, tokens in zip(prompt, together, strict=True):
        fresh.clear_cache()
        assert torch.equal(fresh.generate(row[None], count, temperature, 30, 0.95, seed, window=1)[0], tokens)


def test_windows_take_fewer_passes_and_seeds_matter(decoder):
    prompt = torch.randint(203, (1, 9))
    plain, wide = (decoder.run(prompt, 100, Sampling(temperature=5), window) for window in (1, 16))
    assert plain.passes == 100
    assert wide.passes < 60
    assert not torch.equal(decoder.generate(prompt, 100, 5, seed=1), plain.tokens)


def test_the_whole_context_can_be_used(saved, decoder):
    prompt = torch.randint(203, (1, 1021))
    assert torch.equal(decoder.generate(prompt, 3, window=64), greedy(saved[0], prompt, 3))
    with pytest.raises(ValueError, match="context of 1024"):
        decoder.generate(prompt, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": torch.tensor([[203]])}, "id 203"),
        ({"prompt": torch.tensor([[-1]])}, "id -1"),
        ({"prompt": torch.tensor([1])}, "batch, length"),
        ({"prompt": torch.ones(1, 2)}, "float32"),
        ({"prompt": "text"}, "'text'"),
        ({"num_tokens": -1}, "num_tokens.*-1"),
        ({"temperature": float("nan")}, "temperature.*nan"),
        ({"top_k": -2}, "top_k.*-2"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p.*1.5"),
        ({"window": 65}, "window.*65"),
        ({"seed": 0.5}, "seed.*0.5"),
    ],
)
def test_bad_arguments_are_named(decoder, arguments, message):
    with pytest.raises(ValueError, match=message):
        decoder.generate(**{"prompt": torch.tensor([[1]]), "num_tokens": 2} | arguments)


def damaged(tmp_path, change, **config):
    llama().save_pretrained(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    change(weights)
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | config))
    return tmp_path


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (lambda w: w.pop("model.layers.1.mlp.up_proj.weight"), {}, "lacks the weights model.layers.1.mlp.up_proj"),
        (lambda w: w.pop("lm_head.weight"), {}, "lacks the weights lm_head"),
        (lambda w: w.update(extra=torch.ones(1)), {}, "no place for: extra"),
        (lambda w: w.update({"model.norm.weight": torch.ones(3)}), {}, "model.norm.weight .* has shape"),
        (len, {"num_hidden_layers": 1}, "no place for: model.layers.1"),
        (len, {"rope_scaling": {"rope_type": "yarn"}}, "yarn"),
        (len, {"hidden_act": "gelu"}, "gelu"),
        (len, {"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_checkpoints_that_would_give_wrong_answers_are_refused(tmp_path, change, config, message):
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(damaged(tmp_path, change, **config))


def test_non_finite_logits_raise(tmp_path):
    folder = damaged(tmp_path, lambda weights: weights["model.layers.0.mlp.up_proj.weight"][0].fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="NaN"):
        Decoder.from_pretrained(folder).generate(torch.tensor([[1, 2]]), 9)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def test_truncated_files_and_pickled_code_are_refused(tmp_path):
    file = damaged(tmp_path, len) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        Decoder.from_pretrained(tmp_path)
    file.unlink()
    torch.save({"weight": Touches(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        Decoder.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError, match="absent"):
        Decoder.from_pretrained(tmp_path / "absent")


def test_the_7b_shape_has_the_published_number_of_parameters():
    assert sum(torch.Size(shape).numel() for shape in SHAPES["lvm-7b"].shapes().values()) == 6_544_199_680


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_a_quantised_model_equals_transformers_on_the_rounded_weights(tmp_path, backend, format):
    model, tokens = llama(attention_bias=True, intermediate_size=136).half(), torch.randint(203, (1, 9))
    model.save_pretrained(tmp_path)
    decoder = Decoder(Checkpoint(Source(tmp_path)), None, operators(backend), Precision(format), None)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            codes, scales = quantise(weight.to(decoder.device), format)
            weight.data = (codes.float() * scales[..., None]).flatten(1)[:, : weight.shape[1]].cpu()
    assert relative_error(decoder.logits(tokens), model.float()(tokens).logits) < 1e-2


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("format", "tolerance"), [("int8", 1e-2), ("int4", 0.1)])
def test_a_native_quantised_model_equals_transformers_on_the_rounded_weights(tmp_path, format, tolerance, tied):
    model, tokens, ops = llama(tie_word_embeddings=tied).half(), torch.randint(203, (1, 150)), operators(None)
    model.save_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, backend="cpu", precision=format)
    unrounded = model.float()(tokens).logits
    for layer in model.model.layers:
        gains = dict.fromkeys(("q_proj", "k_proj", "v_proj"), layer.input_layernorm.weight)
        gains |= dict.fromkeys(("gate_proj", "up_proj"), layer.post_attention_layernorm.weight)
        for name, module in layer.named_modules():
            if name.endswith("_proj"):
                module.weight.data = stored(ops, module.weight, format, gains.get(name.split(".")[1])).float()
    if format == "int4":
        model.lm_head.weight = torch.nn.Parameter(stored(ops, model.lm_head.weight, "int8").float(), False)
    expected = model(tokens).logits
    assert relative_error(unrounded, expected) > 2 * tolerance  # What is left is the cache's and activations' rounding.
    for length in (30, 150):  # As a window, and as a prompt.
        assert relative_error(decoder.logits(tokens[:, :length]), expected[:, :length]) < tolerance


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_int8_keeps_a_neuron_that_fires_far_harder_than_the_rest(tmp_path, backend):
    model, tokens = llama(mlp_bias=True).half(), torch.randint(203, (1, 30))
    for mlp in (layer.mlp for layer in model.model.layers):
        for rows in (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.up_proj.bias):
            rows[5] *= 16
        mlp.down_proj.weight[:, 5] /= 256
    model.save_pretrained(tmp_path)
    found = Decoder.from_pretrained(tmp_path, device="cpu", backend=backend, precision="int8").logits(tokens)
    expected = model.float()(tokens).logits
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            codes, scales = quantise(weight, "int8", 32)
            weight.data = (codes * scales[..., None]).flatten(1)[:, : weight.shape[1]]
    assert relative_error(found, expected) < relative_error(model(tokens).logits, expected) / 3


def test_balancing_leaves_an_mlps_output_as_it_was():
    gate, up, down, bias, x = (torch.randn(shape).double() for shape in ((9, 6), (9, 6), (6, 9), (18,), (4, 6)))
    up[2] *= 10
    gate[3] *= 1e4
    gate[4] = 0

    def output(up, bias, down):
        return (torch.nn.functional.silu(x @ gate.T + bias[:9]) * (x @ up.T + bias[9:])) @ down.T

    changed = balance(gate, up, bias, down)
    assert torch.equal(changed[2][:, 3], 16 * down[:, 3])
    assert torch.equal(output(*changed), output(up, bias, down))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_an_8_bit_cache_is_close_and_not_the_same(saved, backend):
    tokens = torch.randint(203, (1, 70))
    decoder = Decoder.from_pretrained(saved[1], device="cpu", backend=backend, cache_precision="fp8")
    assert 1e-3 < relative_error(decoder.logits(tokens), saved[0](tokens).logits) < 0.2


def test_a_batch_that_does_not_fit_is_taken_in_parts_with_the_same_answers(saved, monkeypatch):
    decoder, prompt = Decoder.from_pretrained(saved[1]), torch.randint(203, (7, 20))
    monkeypatch.setattr("cov_engine.lvm.generation.free_bytes", lambda _: 900_000)
    drawn = decoder.run(prompt, 5, Sampling(), 1)
    assert drawn.passes == 3 * 5
    assert torch.equal(drawn.tokens, greedy(saved[0], prompt, 5))
