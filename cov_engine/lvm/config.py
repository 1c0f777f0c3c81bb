"""The shape of a LLaMA, and the weights that it implies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..checks import check_choice

FRAME = 256  # Codes in a picture: a 16x16 grid, row by row.

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


def family_of(settings: Mapping[str, Any]) -> str:
    """DeLVM calls itself InternLM, whose arithmetic is LLaMA's with attention biases."""
    return (
        "lvm" if check_choice("model_type", settings.get("model_type"), ("llama", "internlm")) == "llama" else "delvm"
    )


@dataclass(frozen=True)
class Config:
    hidden: int
    mlp: int
    heads: int
    key_heads: int
    head_size: int
    layers: int
    vocabulary: int
    max_positions: int
    eps: float = 1e-6
    rope_theta: float = 10000.0
    attention_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False

    @classmethod
    def read(cls, settings: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> "Config":
        """Widths come from the tensors; config.json gives what they cannot show."""
        delvm = family_of(settings) == "delvm"
        check_choice("hidden_act", settings.get("hidden_act", "silu"), ("silu",))
        rope = settings.get("rope_scaling") or settings.get("rope_parameters") or settings.get("rotary") or {}
        check_choice("rope_type", rope.get("rope_type", rope.get("type", "default")), ("default", "origin"))
        if settings.get("quantization_config"):
            raise ValueError("the checkpoint is quantised; give its float32, float16 or bfloat16 original")
        try:
            vocabulary, hidden = shapes[f"{EMBEDDING}.weight"]
            heads = settings["num_attention_heads"]
            head_size = shapes["model.layers.0.self_attn.q_proj.weight"][0] // heads
            config = cls(
                hidden=hidden,
                mlp=shapes["model.layers.0.mlp.gate_proj.weight"][0],
                heads=heads,
                key_heads=shapes["model.layers.0.self_attn.k_proj.weight"][0] // head_size,
                head_size=head_size,
                layers=settings["num_hidden_layers"],
                vocabulary=vocabulary,
                max_positions=settings.get("max_position_embeddings", 2048),
                eps=settings.get("rms_norm_eps", 1e-6),
                rope_theta=rope.get("rope_theta") or rope.get("base") or settings.get("rope_theta", 10000.0),
                attention_bias=settings.get("bias", True) if delvm else settings.get("attention_bias", False),
                mlp_bias=settings.get("mlp_bias", False),
                tied=settings.get("tie_word_embeddings", False) and f"{HEAD}.weight" not in shapes,
            )
        except KeyError as error:
            raise ValueError(f"the checkpoint or its config.json lacks {error}") from None
        if not config.key_heads or heads % config.key_heads or head_size % 2:
            raise ValueError(f"num_attention_heads={heads} does not fit the checkpoint's attention weights")
        return config

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, under its name in a transformers checkpoint."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        matrices = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.mlp, self.hidden),
            "mlp.up_proj": (self.mlp, self.hidden),
            "mlp.down_proj": (self.hidden, self.mlp),
        }
        shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (self.hidden,)}
        for table in (EMBEDDING,) if self.tied else (EMBEDDING, HEAD):
            shapes[f"{table}.weight"] = (self.vocabulary, self.hidden)
        for layer in (f"model.layers.{index}" for index in range(self.layers)):
            for norm in ("input_layernorm", "post_attention_layernorm"):
                shapes[f"{layer}.{norm}.weight"] = (self.hidden,)
            for name, shape in matrices.items():
                shapes[f"{layer}.{name}.weight"] = shape
                if self.mlp_bias if name.startswith("mlp") else self.attention_bias:
                    shapes[f"{layer}.{name}.bias"] = shape[:1]
        return shapes


# The paper's Table S4, with the contexts of Tables S5 and S6.
SHAPES = {
    "lvm-300m": Config(1024, 2688, 8, 8, 128, 22, 8192, 2048),
    "lvm-1b": Config(2048, 5504, 16, 16, 128, 22, 8192, 2048),
    "lvm-7b": Config(4096, 11008, 32, 32, 128, 32, 8292, 4096),
}
