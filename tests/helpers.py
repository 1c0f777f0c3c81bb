import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data


def relative_error(found, expected):
    """The largest error in the whole tensor, against its largest value. NaN fails any bound."""
    found, expected = found.double().cpu(), expected.double().cpu()
    assert found.shape == expected.shape
    return float((found - expected).abs().max() / expected.abs().max())


def require_hub(name, file="config.json"):
    try:
        hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


def photo(name="chelsea", size=(160, 120)):
    return Image.fromarray(getattr(data, name)()).resize(size)


def darken(image):
    return Image.fromarray(np.rint((np.asarray(image) / 255) ** 1.4 * 50).astype(np.uint8))


def pixels(image):
    return np.asarray(image).astype(int)


def psnr(a, b, size=(64, 64)):
    return 10 * np.log10(255**2 / np.mean((pixels(a.resize(size)) - pixels(b.resize(size))) ** 2))


def llama(**changes):
    """A small seeded transformers LLaMA in which no norm is 1 and no bias is 0."""
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {
        "vocab_size": 203,
        "hidden_size": 64,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
    }
    torch.manual_seed(1)
    model = LlamaForCausalLM(LlamaConfig(**settings | changes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def greedy(model, prompt, count, num_codes=None):
    for _ in range(count):
        prompt = torch.cat([prompt, model(prompt).logits[:, -1:, :num_codes].argmax(2)], 1)
    return prompt[:, -count:]
