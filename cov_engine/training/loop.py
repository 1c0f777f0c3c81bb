"""The optimisation loop: one-cycle cosine schedule, mixed precision, checkpoints and resume."""

import contextlib
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, PartialState
from tqdm.auto import tqdm

from ..files import read_versioned, replacing, write_versioned

log = logging.getLogger(__name__)

CHECKPOINTS, STATE_FILE = "checkpoints", "state.pt"


@dataclass(frozen=True)
class Plan:
    """How long and how fast to train. The defaults are the paper's Table S5."""

    steps: int
    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    warmup: float = 0.05
    bf16: bool = True
    seed: int = 0
    save_every: int = 250
    micro_batch: int | None = None  # Rows in one forward pass of one process.
    clip: float = 1.0  # The gradient's largest norm.

    def rate_factor(self, step: int) -> float:
        rise = max(1, round(self.warmup * self.steps))
        if step < rise:
            return (step + 1) / rise
        return 0.5 + 0.5 * math.cos(math.pi * (step - rise) / max(1, self.steps - rise))

    def adamw(self, parameters: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, self.learning_rate, self.betas, weight_decay=self.weight_decay, fused=True)


DrawBatch = Callable[[np.random.Generator, int], Sequence[torch.Tensor]]


def fit(
    objective: torch.nn.Module,
    draw_batch: DrawBatch,
    plan: Plan,
    checkpoints: Path,
    optimizers: Sequence[torch.optim.Optimizer] = (),
) -> list[float]:
    """Minimise `objective(*draw_batch(rng, step))`, a mean over the batch's rows, and return each step's loss.

    All randomness comes from (seed, step), so a run that goes on from its checkpoint ends as an unbroken one would.
    Without `optimizers`, AdamW trains every parameter that requires a gradient.
    """
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    device = accelerator.device
    model = accelerator.prepare(objective.train())
    trainable = [p for p in objective.parameters() if p.requires_grad]
    optimizers = optimizers or [plan.adamw(trainable)]
    state = checkpoints / STATE_FILE
    losses = _load(state, objective, optimizers) if state.exists() else []

    hidden = None if accelerator.is_main_process else True
    steps = tqdm(range(len(losses), plan.steps), "train", plan.steps, initial=len(losses), disable=hidden)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for step in steps:
            rng = np.random.default_rng([plan.seed, step])
            batch = draw_batch(rng, step)
            torch.manual_seed(int(rng.integers(2**62)) + accelerator.process_index)
            losses.append(_accumulate(accelerator, model, batch, plan))
            if not math.isfinite(losses[-1]):
                raise FloatingPointError(f"the loss is {losses[-1]} at step {step + 1}; lower the learning rate")
            torch.nn.utils.clip_grad_norm_(trainable, plan.clip)
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = plan.learning_rate * plan.rate_factor(step)
                optimizer.step()
                optimizer.zero_grad()
            steps.set_postfix(loss=losses[-1], refresh=False)
            if accelerator.is_main_process and (len(losses) % plan.save_every == 0 or len(losses) == plan.steps):
                log.info("step %d of %d, loss %.4f", len(losses), plan.steps, np.mean(losses[-plan.save_every :]))
                _save(state, objective, optimizers, losses)
    objective.eval()
    return losses


def _accumulate(accelerator: Accelerator, model: Any, batch: Sequence[torch.Tensor], plan: Plan) -> float:
    """Gradients of the whole batch's loss, however its rows are shared among processes and forward passes."""
    rows, processes = len(batch[0]), accelerator.num_processes
    if rows < processes:
        raise ValueError(f"a batch of {rows} cannot be shared among {processes} processes")
    own = [part[accelerator.process_index :: processes].to(accelerator.device) for part in batch]
    pieces = list(zip(*(part.split(plan.micro_batch or rows) for part in own), strict=True))
    total = torch.zeros((), device=accelerator.device)
    for piece in pieces:
        with contextlib.nullcontext() if piece is pieces[-1] else accelerator.no_sync(model):
            with torch.autocast(accelerator.device.type, torch.bfloat16, enabled=plan.bf16):
                share = model(*piece) * len(piece[0]) / rows
            accelerator.backward(share * processes)  # The processes' gradients are averaged.
        total += share.detach()
    return float(accelerator.reduce(total, "sum"))


def _save(path: Path, objective: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer], losses: list) -> None:
    # Frozen matrices are left out: they are the 13 GB base model.
    frozen = {name for name, parameter in objective.named_parameters() if not parameter.requires_grad}
    weights = {name: tensor for name, tensor in objective.state_dict().items() if name not in frozen}
    state = {
        "version": 1,
        "weights": weights,
        "optimizers": [each.state_dict() for each in optimizers],
        "losses": losses,
    }
    with replacing(path) as partial:
        torch.save(state, partial)


def _load(path: Path, objective: torch.nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> list[float]:
    state = torch.load(path, "cpu", weights_only=True)
    objective.load_state_dict(objective.state_dict() | state["weights"])
    for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(saved)
    return state["losses"]


def epoch_rows(count: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """A step's rows, in epochs over `count` of them, each in a seeded order."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    orders = {epoch: np.random.default_rng([seed, 1, epoch]).permutation(count) for epoch in set(epochs)}
    return np.array([orders[epoch][place] for epoch, place in zip(epochs, places, strict=True)])


def claim(out: Path, run: dict[str, Any], kind: str, marker: str) -> None:
    """`out` must be empty, or hold the checkpoints of this very run. A finished `kind` has the file `marker`."""
    record = out / CHECKPOINTS / "run.json"
    if record.exists() and record.with_name(STATE_FILE).exists():
        earlier = read_versioned(record)
        if changed := [name for name, value in run.items() if earlier.get(name) != value]:
            raise ValueError(
                f"{out} holds an unfinished run with {changed[0]} {earlier.get(changed[0])}, not {run[changed[0]]}; "
                "repeat its command, or choose another folder"
            )
    elif out.exists() and any(path.name != CHECKPOINTS for path in out.iterdir()):
        finished = f"holds a finished {kind}" if (out / marker).exists() else "is not empty"
        raise ValueError(f"{out} {finished}; choose another folder")
    else:
        write_versioned(record, run)


def finish(out: Path, losses: Sequence[float], save: Callable[[], None]) -> None:
    """The main process writes the result. The checkpoints go last, so a run killed here still resumes."""
    state = PartialState(cpu=not torch.cuda.is_available())
    if state.is_main_process:
        plot_losses(losses, out / "loss.png")
        save()
        shutil.rmtree(out / CHECKPOINTS)
    state.wait_for_everyone()


def plot_losses(losses: Sequence[float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, linewidth=0.8)
    axes.set(xlabel="step", ylabel="loss")
    with replacing(path) as partial:
        figure.savefig(partial)
