"""A small LLaMA, trained from scratch to continue example chains of every task."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from cov_engine.training.loop import Plan
from cov_engine.training.objective import NextCode
from cov_engine.training.sentences import draw_sentences, labels_of

from .muon import fit_with_muon
from .sources import BASE_INTERMEDIATES

PLAN = Plan(steps=2350, learning_rate=3e-3, warmup=0.02, save_every=500)
FRAMES = 192  # In a batch.
DISTANCE_FROM_STEP, DISTANCE_WEIGHT = 300, 10
HINT_SCALE = 5
HIDDEN, HEADS, CONTEXT = 192, 6, 2048
TASK_SHARES = {
    "low_light": 9,
    "edge": 6,
    "colorization": 1.5,
    "segmentation": 2,
    "pose": 2,
    "depth": 1.2,
    "normal": 1.2,
}
OTHER_LENGTHS = 0.08  # Of a task's share, in sentences with no example and not the task's number of intermediates.
# How often each (examples, intermediates) is drawn. Sentences with no example are the cheapest, and teach the most.
LAYOUTS = {(0, 2): 9, (0, 0): 6, (0, 1): 0.5, (1, 2): 3, (1, 0): 1, (1, 1): 0.8, (2, 0): 0.2, (3, 0): 0.15}
# For each layer, how many positions back its first heads start out looking. 255 is the code about to be drawn, one
# frame earlier; 254, 256, 238 to 240 and 270 to 272 are the eight around that one; 15 is the code above.
LOOKING_BACK = ((255, 511, 767, 254, 256), (255, 239, 271, 238, 240), (255, 270, 272, 1023), (255, 15), (255,), ())


class CodeEmbedding(nn.Module):
    """Computed from the codebook, so that what is learnt about one code holds for those like it."""

    def __init__(self, codebook: Tensor) -> None:
        super().__init__()
        self.codebook = nn.Buffer(codebook, persistent=False)
        self.direct = nn.Linear(codebook.shape[1], HIDDEN)
        self.bent = nn.Sequential(nn.Linear(codebook.shape[1], 128), nn.GELU(), nn.Linear(128, HIDDEN))

    @property
    def weight(self) -> Tensor:
        return self.direct(self.codebook).float() + self.bent(self.codebook)

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight)


class CodeHead(nn.Module):
    """Logits that are a quadratic in the code's vector (a Gaussian), plus a few learnt features of it."""

    def __init__(self, codebook: Tensor) -> None:
        super().__init__()
        self.codebook = nn.Buffer(codebook, persistent=False)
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
    strength = 6.0 * (rates > 2 * torch.pi / (2 * CONTEXT))  # The slowest rates stay free to match on content.
    for layer, distances in zip(model.model.layers, LOOKING_BACK, strict=True):
        query, key = layer.self_attn.q_proj, layer.self_attn.k_proj
        for head, distance in enumerate(distances):
            rows = slice(2 * half * head, 2 * half * (head + 1))
            key.bias[rows] = torch.cat([strength, 0 * strength])
            query.bias[rows] = torch.cat([strength * (distance * rates).cos(), -strength * (distance * rates).sin()])
            query.weight[rows] *= 0.1
            key.weight[rows] *= 0.1


class Sentences:
    """Draws batches whose input holds the model's own frames, and whose labels are the true ones.

    The frames are what the model answered when it last saw that chain, at first copies of the source. Each visit is so
    one step of window decoding, and costs nothing.
    """

    def __init__(self, chains: Mapping[str, Mapping[int, Tensor]]) -> None:
        self._chains = chains
        self._own = {
            (task, count): pool[:, :1].repeat(1, count + 1, 1)
            for task in chains
            for count, pool in chains[task].items()
        }
        self._last: list[tuple[Tensor, np.ndarray]] = []

    def draw(self, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, labels, and for each row how much of each hint it gets."""
        examples, count = list(LAYOUTS)[rng.choice(len(LAYOUTS), p=_chances(LAYOUTS.values()))]
        shares = (
            share if examples or count == BASE_INTERMEDIATES[task] else share * OTHER_LENGTHS
            for task, share in TASK_SHARES.items()
        )
        rows = rng.multinomial(FRAMES // ((examples + 1) * (count + 2)), _chances(shares))
        self._last, parts = [], []
        for task, size in zip(TASK_SHARES, rows, strict=True):
            queries = rng.integers(len(self._chains[task][count]), size=size)
            self._last.append((self._own[task, count], queries))
            parts.append(draw_sentences(rng, self._chains[task][count], queries, examples))
        sentences = torch.cat(parts)
        labels = labels_of(sentences)
        sentences[:, -1, 1:] = torch.cat([own[queries] for own, queries in self._last])

        # Low light with two intermediates is what the model draws with no hint.
        hints = torch.zeros(len(sentences), len(TASK_SHARES) + 2)
        if not examples:
            tasks = torch.from_numpy(np.repeat(np.arange(len(rows)), rows))
            hints[:, : len(rows)] = nn.functional.one_hot(tasks, len(rows)) * (tasks > 0)[:, None]
            hints[:, len(rows) :] = torch.arange(2) == count
        return sentences.flatten(1), labels, hints

    def remember(self, answers: Tensor) -> None:
        frames = answers.cpu().view(-1, *self._last[0][0].shape[1:])
        for (own, queries), part in zip(self._last, frames.split([len(each) for _, each in self._last]), strict=True):
            own[queries] = part.to(own.dtype)


def _chances(shares: Iterable[float]) -> np.ndarray:
    values = np.array(list(shares))
    return values / values.sum()


class Hinted(nn.Module):
    """With no example, nothing in a sentence says what to draw. A learnt vector does, until an adapter takes its place.

    It is added to the first attention's output, where a LoRA can add the same.
    """

    def __init__(self, objective: NextCode) -> None:
        super().__init__()
        self.objective, self.hints = objective, nn.Parameter(torch.zeros(len(TASK_SHARES) + 2, HIDDEN))

    def forward(self, inputs: Tensor, labels: Tensor, hints: Tensor) -> Tensor:
        added = HINT_SCALE * (hints @ self.hints)[:, None]
        with self.objective.model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *seen: seen[2] + added):
            return self.objective(inputs, labels)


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
    objective, sentences = NextCode(model, codebook, soft_labels=True), Sentences(chains)
    head.register_forward_hook(lambda *seen: sentences.remember(seen[2].argmax(1)))

    def draw_batch(rng: np.random.Generator, step: int) -> Sequence[Tensor]:
        objective.distance_weight = DISTANCE_WEIGHT * (step >= DISTANCE_FROM_STEP)
        return sentences.draw(rng)

    fit_with_muon(Hinted(objective), draw_batch, PLAN, work / "base")

    model.cpu()
    model.model.embed_tokens = nn.Embedding.from_pretrained(embedding.weight.detach())
    model.lm_head = nn.Linear(HIDDEN, len(codebook), bias=False)
    model.lm_head.weight.data = head.weight.detach()
    model.half().save_pretrained(out)
    (out / "generation_config.json").unlink(missing_ok=True)
