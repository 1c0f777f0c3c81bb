"""How a chain is built."""

from dataclasses import dataclass

from ..checks import check_choice, check_int

METHODS = ("slerp", "linear", "rgb")  # Spherical in noise, and the baselines: linear in noise and linear in pixels.
MOST_INTERMEDIATES = 1000


@dataclass(frozen=True)
class ChainSettings:
    num_intermediates: int = 2
    method: str = "slerp"
    num_inference_steps: int = 50

    def __post_init__(self) -> None:
        check_int("num_intermediates", self.num_intermediates, 0, MOST_INTERMEDIATES)
        check_int("num_inference_steps", self.num_inference_steps, 1)
        check_choice("method", self.method, METHODS)

    @property
    def needs_diffusion(self) -> bool:
        return self.num_intermediates > 0 and self.method != "rgb"
