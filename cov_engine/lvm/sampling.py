"""How tokens are drawn."""

from dataclasses import dataclass

from ..checks import check_float, check_int


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        check_float("temperature", self.temperature, 0)
        check_int("top_k", self.top_k, 0, 2**31)
        check_int("seed", self.seed, -(2**63), 2**64 - 1)
        if not check_float("top_p", self.top_p, 0, 1):
            raise ValueError("top_p must be above 0, not 0; for greedy decoding set temperature=0")

    def settings(self) -> list[float]:
        """As the `sample` operator takes them. A top-p too small for float32 still keeps the best code."""
        return [self.temperature, self.top_k, max(self.top_p, 1e-30)]

    def signed_seed(self) -> int:
        return (int(self.seed) + 2**63) % 2**64 - 2**63
