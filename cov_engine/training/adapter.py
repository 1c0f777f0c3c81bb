"""Tuning a LoRA adapter on code shards, with peft."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ..checks import check_float, check_int
from ..files import replacing
from ..lvm.as_transformers import as_transformers
from ..lvm.checkpoint import Checkpoint
from ..parts import Parts
from ..prompt import check_fit
from ..source import Source
from ..tuned import TASK_FILE, TaskSettings
from .loop import CHECKPOINTS, Plan, claim, epoch_rows, finish, fit
from .objective import NextCode
from .presets import Recipe
from .sentences import draw_sentences, labels_of
from .shards import read_shards

TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def _trainable(checkpoint: Checkpoint, recipe: Recipe, name: str) -> Any:
    """The checkpoint as transformers' LLaMA under peft, so that the adapter is a plain peft folder."""
    from peft import LoraConfig, get_peft_model

    # Autocast would round the frozen matrices to bf16 at every step anyway.
    frozen = torch.bfloat16 if recipe.bf16 else torch.float32
    model = as_transformers(checkpoint, torch.device("cpu"), frozen, torch.float32)
    if recipe.gradient_checkpointing:
        # transformers renamed it during version 5.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    model.name_or_path = name
    lora = LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, lora_dropout=recipe.dropout, target_modules=list(TARGETS))
    return get_peft_model(model, lora)


@dataclass(frozen=True)
class _Batches:
    """Epochs over the chains in a seeded order. A step's sentences do not depend on how they are split up."""

    chains: Tensor
    recipe: Recipe

    def __call__(self, rng: np.random.Generator, step: int) -> list[Tensor]:
        recipe = self.recipe
        queries = epoch_rows(len(self.chains), recipe.batch_size, recipe.seed, step)
        sentences = draw_sentences(rng, self.chains, queries, int(rng.choice(recipe.examples)))
        return [sentences.flatten(1), labels_of(sentences)]


def train_adapter(parts: Parts, shards: Sequence[Path], out: Path, recipe: Recipe) -> list[float]:
    """Write a task folder that `Pipeline` opens, and return each step's loss. The same call resumes a killed run."""
    source = Source(parts.decoder)
    checkpoint, tokenizer = Checkpoint(source), parts.open_tokenizer()
    manifest, chains = read_shards(shards, tokenizer)
    _check(recipe, len(chains))
    check_fit(max(recipe.examples), manifest.chains.num_intermediates, checkpoint.config.max_positions)
    steps = recipe.steps or math.ceil(recipe.epochs * len(chains) / recipe.batch_size)
    state = PartialState(cpu=not torch.cuda.is_available())
    with state.main_process_first():
        run = {"model": str(source), "codes": [len(chains), int(chains.sum(dtype=torch.int64))], **recipe.identity()}
        claim(out, run, "adapter", TASK_FILE)

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.seed)
        model = _trainable(checkpoint, recipe, "" if source.folder else str(source))
    plan = Plan(
        steps,
        recipe.learning_rate,
        warmup=recipe.warmup,
        bf16=recipe.bf16,
        seed=recipe.seed,
        save_every=recipe.save_every,
        micro_batch=recipe.micro_batch,
    )
    objective = NextCode(model, tokenizer.codebook, recipe.own_frames, recipe.soft_labels, recipe.distance_weight)
    losses = fit(objective, _Batches(chains, recipe), plan, out / CHECKPOINTS)

    def save() -> None:
        for parameter in model.parameters():
            if parameter.requires_grad and recipe.save_fp16:
                parameter.data = parameter.data.half()
        shown = np.random.default_rng(recipe.seed).choice(len(chains), recipe.examples[0], replace=False)
        base = checkpoint.fingerprint()
        settings = TaskSettings(manifest.task, manifest.chains, manifest.tokenizer, examples=chains[shown], base=base)
        # Written aside and then moved, the weights last, so that a full disk leaves only a run to resume.
        staged = out / CHECKPOINTS / "adapter"
        shutil.rmtree(staged, ignore_errors=True)
        with replacing(staged) as folder:
            model.save_pretrained(folder, save_embedding_layers=False)
            settings.write(folder, training=asdict(recipe) | {"steps": steps, "chains": len(chains)})
        for name in ("adapter_config.json", TASK_FILE, "adapter_model.safetensors"):
            (staged / name).replace(out / name)

    finish(out, losses, save)
    return losses


def _check(recipe: Recipe, chains: int) -> None:
    for name in ("batch_size", "micro_batch", "rank", "save_every"):
        check_int(name, getattr(recipe, name), 1)
    for name, most in (("learning_rate", 1), ("warmup", 1), ("dropout", 0.9), ("alpha", 1e6), ("distance_weight", 1e3)):
        check_float(name, getattr(recipe, name), 0, most)
    check_int("seed", recipe.seed, 0, 2**32)
    check_float("epochs", recipe.epochs, 1e-6)
    if recipe.steps is not None:
        check_int("steps", recipe.steps, 1)
    for count in recipe.examples:
        if check_int("examples", count, 0) >= chains:
            raise ValueError(f"{count} examples and a query need {count + 1} chains, and the shards hold {chains}")
