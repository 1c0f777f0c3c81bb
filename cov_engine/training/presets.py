"""The settings of a tuning run, and the named ones."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's Table S5. AdamW's betas (0.9, 0.95) and weight decay 0.01 are fixed, as there."""

    epochs: float = 50
    steps: int | None = None  # In place of epochs.
    batch_size: int = 224  # Sentences in a step, over all processes.
    learning_rate: float = 1e-3
    warmup: float = 0.05
    rank: int = 32
    alpha: int = 64
    dropout: float = 0.1
    examples: tuple[int, ...] = (1,)  # Each step draws its number of example chains from these; the first is stored.
    own_frames: bool = False
    soft_labels: bool = False
    distance_weight: float = 0.0
    seed: int = 0
    bf16: bool = True
    micro_batch: int = 4  # Sentences in one forward pass of one process.
    gradient_checkpointing: bool = True
    save_every: int = 50
    save_fp16: bool = False

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with the killed one. The rest only trades memory against time."""
        free = ("micro_batch", "gradient_checkpointing", "save_every", "save_fp16")
        return {key: value for key, value in asdict(self).items() if key not in free} | {
            "examples": list(self.examples)
        }


PRESETS = {
    "s5": Recipe(),
    "s6": Recipe(epochs=20, warmup=0.1),
    "small": Recipe(
        steps=500,
        batch_size=4,
        learning_rate=1.5e-3,
        dropout=0.0,
        examples=(0,) * 7 + (1,),
        own_frames=True,
        soft_labels=True,
        distance_weight=10.0,
        gradient_checkpointing=False,
        save_every=250,
        save_fp16=True,
    ),
}
