"""The properties of a GPU that launches depend on."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Card:
    capability: int  # 80 for an A100, 90 for Hopper. 0 is Triton's interpreter, which runs no PTX.
    multiprocessors: int
    shared_memory: int  # The most that one program can have.

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(0, 4, 99 << 10)  # So small that the tests' matrices take the branches of real ones.
        card: Any = torch.cuda.get_device_properties(device)  # Some versions' annotations lack a property.
        return cls(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)

    @property
    def chaining(self) -> dict[str, bool]:
        """The launch options with which a kernel starts while the one before it still runs: see `chain.py`."""
        return {"CHAINED": True, "launch_pdl": True} if self.capability >= 90 else {"CHAINED": False}
