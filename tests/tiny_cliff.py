"""Stand-ins for the weights that tests cannot download."""

import functools
import string

import torch

from cov_engine.cliff.model import Cliff
from cov_engine.cliff.settings import Settings


@functools.cache
def cliff():
    """Random weights in which no norm is 1, no bias is 0 and no two blocks are alike. Do not change it."""
    model = Cliff.random(Settings(short_side=96, proposals=12)).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and not name.endswith("freq_weight"):
            tensor += 0.2 * (torch.rand(tensor.shape, generator=generator) - 0.5)
        elif ".layers.1." in name:
            tensor.copy_(tensor.flip(0))
    return model


def clip(folder):
    """A one-layer CLIP with a tokenizer of single letters."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

    tokens = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = shape | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=shape | {"image_size": 32, "patch_size": 8}))
    pictures = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = CLIPProcessor(image_processor=pictures, tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[]))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model.eval().requires_grad_(False), processor
