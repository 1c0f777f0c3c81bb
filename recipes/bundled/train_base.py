"""A small LLaMA, trained from scratch to continue example chains of every task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from cov_engine.training.loop import Plan
from cov_engine.training.objective import NextCode
from cov_engine.training.sentences import draw_sentences, labels_of

from .mistakes import Mistakes
from .muon import fit_with_muon

PLAN = Plan(steps=5600, learning_rate=3e-3, warmup=0.02, save_every=200)
TRUE_FRAME_STEPS = 1200  # After these, the input holds the frames that the model itself draws.
DISTANCE_FROM_STEP, DISTANCE_WEIGHT = 3600, 10
HINT_SCALE = 5
HIDDEN, HEADS, CONTEXT = 192, 4, 2048
TASK_SHARES = {"low_light": 10, "edge": 3, "colorization": 2, "segmentation": 2, "pose": 2, "depth": 2, "normal": 2}
# How often each (examples, intermediates) is drawn. Sentences with no example are the cheapest, and teach the most.
TRUE_LAYOUTS = {(0, 2): 10, (1, 2): 5, (1, 0): 2.5, (1, 1): 1.5, (2, 0): 0.5, (3, 0): 0.5}
OWN_LAYOUTS = {(0, 2): 8, (0, 0): 3, (0, 1): 1, (1, 2): 4.5, (1, 0): 1.5, (1, 1): 1.5, (2, 0): 0.3, (3, 0): 0.2}
# For each layer, how many positions back its first heads start out looking. 255 is the code about to be drawn, one
# frame earlier; 254 and 239 are the codes to the right of that one and below it; 15 is the code above.
LOOKING_BACK = ((255, 511, 767, 15), (255, 254, 239), (255, 1023), (255,))


class CodeEmbedding(nn.Module):
    """Computed from the codebook, so that what is learnt about one code holds for those like it."""

    def __init__(self, codebook: Tensor) -> None:
        super().__init__()
        self.codebook = codebook
        self.hint: Tensor | int = 0
        self.direct = nn.Linear(codebook.shape[1], HIDDEN)
        self.bent = nn.Sequential(nn.Linear(codebook.shape[1], 128), nn.GELU(), nn.Linear(128, HIDDEN))

    @property
    def weight(self) -> Tensor:
        return self.direct(self.codebook).float() + self.bent(self.codebook) + self.hint

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight)


class CodeHead(nn.Module):
    """Logits that are a quadratic in the code's vector (a Gaussian), plus a few learnt features of it."""

    def __init__(self, codebook: Tensor) -> None:
        super().__init__()
        self.codebook = codebook
        width = codebook.shape[1]
        self.bent = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, 15))
        self.mix = nn.Linear(HIDDEN, 2 * width + 16, bias=False)
        nn.init.zeros_(self.mix.weight)

    def features(self) -> Tensor:
        squares = self.codebook.square() - 1
        return torch.cat(
            [3 * self.codebook, 0.5 * squares, 1.5 * squares.sum(1, True), 2 * self.bent(self.codebook)], 1
        )

    @property
    def weight(self) -> Tensor:
        return self.features() @ self.mix.weight

    def forward(self, hidden: Tensor) -> Tensor:
        return self.mix(hidden) @ self.features().T


@torch.no_grad()
def _aim_heads(model: LlamaForCausalLM) -> None:
    """Under RoPE, a key bias and the same bias turned back by d positions as the query score highest at distance d."""
    half = HIDDEN // HEADS // 2
    rates = 10000 ** (-torch.arange(half) / half)
    strength = 5.0 * (rates > 2 * torch.pi / (2 * CONTEXT))  # The slowest rates stay free to match on content.
    for layer, distances in zip(model.model.layers, LOOKING_BACK, strict=True):
        query, key = layer.self_attn.q_proj, layer.self_attn.k_proj
        for head, distance in enumerate(distances):
            rows = slice(2 * half * head, 2 * half * (head + 1))
            key.bias[rows] = torch.cat([strength, 0 * strength])
            query.bias[rows] = torch.cat([strength * (distance * rates).cos(), -strength * (distance * rates).sin()])
            query.weight[rows] *= 0.1
            key.weight[rows] *= 0.1


def train_base(chains: Mapping[str, Mapping[int, Tensor]], codebook: Tensor, out: Path, work: Path) -> None:
    """`chains[task][intermediates]` is codes [chains, frames, 256]."""
    config = LlamaConfig(
        vocab_size=len(codebook),
        hidden_size=HIDDEN,
        intermediate_size=512,
        num_hidden_layers=len(LOOKING_BACK),
        num_attention_heads=HEADS,
        max_position_embeddings=CONTEXT,
        attention_bias=True,
        initializer_range=0.04,
        bos_token_id=None,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config)
    _aim_heads(model)
    embedding, head = CodeEmbedding(codebook), CodeHead(codebook)
    model.model.embed_tokens, model.lm_head = embedding, head
    # With no example, nothing in a sentence says what to draw. These vectors do, until an adapter takes their place.
    model.hints = nn.Embedding.from_pretrained(torch.zeros(len(TASK_SHARES) + 3, HIDDEN), freeze=False)
    objective, mistakes = NextCode(model, codebook, soft_labels=True), Mistakes(codebook)

    def choose(rng: np.random.Generator, shares: Mapping[Any, float]) -> Any:
        return list(shares)[rng.choice(len(shares), p=np.array(list(shares.values())) / sum(shares.values()))]

    def draw(rng: np.random.Generator, task: str, examples: int, intermediates: int) -> Tensor:
        pool = chains[task][intermediates]
        return draw_sentences(rng, pool, rng.integers(len(pool), size=1), examples)

    def draw_batch(rng: np.random.Generator, step: int) -> list[Tensor]:
        objective.own_frames, embedding.hint = step >= TRUE_FRAME_STEPS, 0
        objective.distance_weight = DISTANCE_WEIGHT * (step >= DISTANCE_FROM_STEP)
        examples, intermediates = choose(rng, OWN_LAYOUTS if objective.own_frames else TRUE_LAYOUTS)
        rows = (12 if objective.own_frames else 16) // ((examples + 1) * (intermediates + 2))
        if objective.own_frames and not examples:
            task = choose(rng, TASK_SHARES)
            sentences = torch.cat([draw(rng, task, 0, intermediates) for _ in range(rows)])
            of_task, of_length = model.hints.weight[[3 + list(TASK_SHARES).index(task), intermediates]]
            embedding.hint = HINT_SCALE * (of_task * (task != "low_light") + of_length * (intermediates != 2))
        else:
            sentences = torch.cat([draw(rng, choose(rng, TASK_SHARES), examples, intermediates) for _ in range(rows)])
        if objective.own_frames:
            return [sentences.flatten(1), labels_of(sentences)]
        return [mistakes(rng, sentences).flatten(1), labels_of(sentences, every_chain=True)]

    fit_with_muon(objective, draw_batch, PLAN, work / "base")

    embedding.hint = 0
    del model.hints
    model.model.embed_tokens = nn.Embedding.from_pretrained(embedding.weight.detach())
    model.lm_head = nn.Linear(HIDDEN, len(codebook), bias=False)
    model.lm_head.weight.data = head.weight.detach()
    model.half().save_pretrained(out)
    (out / "generation_config.json").unlink(missing_ok=True)
