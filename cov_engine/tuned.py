"""A tuned task: a peft folder, with the settings and example chains that go with it in `task.json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .diffusion.settings import ChainSettings
from .files import PathLike, read_versioned, write_versioned
from .lvm.checkpoint import Checkpoint
from .lvm.config import FRAME
from .lvm.lora import Adapter
from .lvm.sampling import Sampling
from .source import Source

TASK_FILE = "task.json"


@dataclass(frozen=True)
class TaskSettings:
    name: str
    chains: ChainSettings | None = None  # None for a plain peft folder, which says nothing about its prompts.
    tokenizer: str | None = None  # The codebook's fingerprint.
    sampling: Sampling = field(default_factory=Sampling)
    examples: Tensor | None = None  # Codes [examples, frames, 256].
    base: str | None = None  # The decoder's fingerprint.

    @classmethod
    def read(cls, source: Source) -> "TaskSettings":
        path = source.find(TASK_FILE)
        if path is None:
            return cls(Path(source.location).name)
        stored = read_versioned(path)
        try:
            chains = ChainSettings(**stored["chains"])
            codes = [int(code) for chain in stored["examples"] for frame in chain for code in frame.split()]
            examples = torch.tensor(codes, dtype=torch.int64).view(
                len(stored["examples"]), chains.num_intermediates + 2, FRAME
            )
            sampling = Sampling(**stored["sampling"])
            return cls(stored["name"], chains, stored["tokenizer"], sampling, examples, stored.get("base"))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} has a missing or wrong field: {error}") from None

    def require_codebook(self, fingerprint: str, adapter: object, tokenizer: object) -> None:
        if self.tokenizer not in (None, fingerprint):
            raise ValueError(f"the adapter {adapter} was tuned with another codebook than {tokenizer}'s")

    def write(self, folder: Path, **notes: Any) -> None:
        assert self.examples is not None
        content = {
            "name": self.name,
            "chains": vars(self.chains),
            "tokenizer": self.tokenizer,
            "base": self.base,
            "sampling": {name: getattr(self.sampling, name) for name in ("temperature", "top_k", "top_p")},
            **notes,
            "examples": [[" ".join(map(str, frame)) for frame in chain] for chain in self.examples.tolist()],
        }
        write_versioned(folder / TASK_FILE, content)


def open_adapter(folder: PathLike, checkpoint: Checkpoint) -> tuple[TaskSettings, Adapter]:
    source = Source(folder)
    settings, adapter = TaskSettings.read(source), Adapter(source, checkpoint.config)
    if settings.base not in (None, checkpoint.fingerprint()):
        raise ValueError(f"the adapter {source} was tuned for another base model of the same shape")
    return settings, adapter
