"""A LLaMA's weights in transformers' own model: for peft to tune, and as the peer in benchmarks."""

from typing import Any

import torch

from .checkpoint import Weights


def as_transformers(weights: Weights, device: torch.device, projections: torch.dtype, rest: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig
    from transformers.initialization import no_init_weights

    shape = weights.config
    config = LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_size,
        max_position_embeddings=shape.max_positions,
        rms_norm_eps=shape.eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        attention_bias=shape.attention_bias,
        mlp_bias=shape.mlp_bias,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=None,  # No code ends a picture.
    )
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=rest)
    for key, parameter in model.named_parameters():
        dtype = projections if key.endswith("_proj.weight") else rest
        parameter.data = weights.read([key])[0].to(device, dtype, copy=True)
    return model.to(device)
