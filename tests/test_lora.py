import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from cov_engine import Decoder
from cov_engine.lvm.lora import Adapter
from cov_engine.source import Source

from .helpers import greedy, llama, relative_error, require_hub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ADAPTERS = {
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "all linear": {"target_modules": "all-linear", "use_rslora": True},
    "regex": {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    "patterns": {
        "target_modules": ["k_proj", "o_proj", "gate_proj"],
        "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.gate_proj": 7},
        "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 3, "proj": 99},
    },
    "some layers": {
        "target_modules": ["q_proj", "up_proj"],
        "layers_to_transform": [1],
        "exclude_modules": ["up_proj"],
    },
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
    "head": {"target_modules": ["lm_head"]},
    "biases": {"target_modules": ["v_proj"], "bias": "all", "lora_bias": True},
    "saved modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
}


def tune(model, folder, spread=0.1, **options):
    tuned = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 12} | options)).eval()
    with torch.no_grad():
        for parameter in tuned.parameters():
            if parameter.requires_grad:
                parameter += spread * torch.randn_like(parameter)
    tuned.save_pretrained(folder)
    return tuned.requires_grad_(False)


@pytest.fixture
def base(tmp_path):
    model = llama(attention_bias=True)
    model.save_pretrained(tmp_path / "base")
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_merged_logits_equal_peft(tmp_path, kind, tied):
    model, tokens = llama(attention_bias=True, tie_word_embeddings=tied), torch.randint(203, (2, 30))
    model.save_pretrained(tmp_path / "base")
    before = model(tokens).logits
    expected = tune(model, tmp_path / "lora", **ADAPTERS[kind])(tokens).logits
    assert relative_error(before, expected) > 0.01
    assert relative_error(Decoder.from_pretrained(tmp_path / "base", tmp_path / "lora").logits(tokens), expected) < 2e-5


def test_an_adapter_on_real_weights_equals_peft(tmp_path):
    from transformers import AutoModelForCausalLM

    name, tokens = require_hub("HuggingFaceTB/SmolLM2-135M"), torch.randint(100, 9000, (1, 40))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tuned = tune(model, tmp_path, 0.01, target_modules="all-linear")
    decoder = Decoder.from_pretrained(name, tmp_path, precision="fp32")
    assert relative_error(decoder.logits(tokens), tuned(tokens).logits) < 1e-4
    assert torch.equal(decoder.generate(tokens, 6), greedy(tuned, tokens, 6, 8192))


def test_16_bit_weights_are_merged_in_float32_and_rounded_once(tmp_path, base):
    tune(base, tmp_path / "lora", target_modules="all-linear").merge_and_unload().save_pretrained(tmp_path / "merged")
    tokens = torch.randint(203, (1, 30))
    ours = Decoder.from_pretrained(tmp_path / "base", tmp_path / "lora", precision="bf16").logits(tokens)
    assert relative_error(ours, Decoder.from_pretrained(tmp_path / "merged", precision="bf16").logits(tokens)) < 2e-3


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [1]},
        {"use_a_later_invention": True},
    ],
)
def test_variants_with_other_arithmetic_are_refused(tmp_path, base, option):
    tune(base, tmp_path / "lora", target_modules=["q_proj"])
    path = tmp_path / "lora" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | option))
    with pytest.raises(ValueError, match=next(iter(option))):
        Decoder.from_pretrained(tmp_path / "base", tmp_path / "lora")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {name: w[name] for name in w if "layers.1" not in name}, "lacks the weight model.layers.1"),
        (
            lambda w: w | {"base_model.model.model.layers.2.self_attn.q_proj.lora_A.weight": torch.ones(4, 64)},
            "no place",
        ),
        (lambda w: {name: torch.ones(4, 32) for name in w}, "another base model"),
        (lambda w: {name: w[name] / 0 for name in w}, "NaN or infinity"),
    ],
)
def test_missing_left_over_and_foreign_weights_are_refused(tmp_path, base, change, message):
    tune(base, tmp_path / "lora", target_modules=["q_proj"])
    path = tmp_path / "lora" / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    with pytest.raises(ValueError, match=message):
        Decoder.from_pretrained(tmp_path / "base", tmp_path / "lora")


def test_a_thousand_switches_need_no_files_and_leave_the_base_bit_identical(tmp_path, base):
    tune(base, tmp_path / "lora", target_modules="all-linear")
    decoder, tokens = Decoder.from_pretrained(tmp_path / "base", precision="bf16"), torch.randint(203, (1, 8))
    adapter, plain = Adapter(Source(tmp_path / "lora"), decoder.config), decoder.logits(tokens)
    tuned = Decoder.from_pretrained(tmp_path / "base", tmp_path / "lora", precision="bf16").logits(tokens)
    decoder.use_adapter(adapter)
    (tmp_path / "base" / "model.safetensors").unlink()
    for chosen, expected in [(adapter, tuned), (None, plain)] * 500:
        decoder.use_adapter(chosen)
        assert torch.equal(decoder.logits(tokens), expected)
