"""DDIM's noise levels and the update between two of them, for inversion and denoising alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ..checks import check_choice, check_int

SETTINGS = (
    "num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr",
    "timestep_spacing", "steps_offset", "set_alpha_to_one",
)  # fmt: skip


@dataclass(frozen=True)
class Level:
    timestep: int
    alpha_bar: float


@dataclass(frozen=True)
class Step:
    timestep: int  # What the network is told.
    scales: tuple[float, float]  # Of the sample and of the network's prediction.


class Schedule:
    """Built from the model's own scheduler config, whichever scheduler that names. It never clips."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if "beta_schedule" not in config:
            raise ValueError(f"the scheduler {config.get('_class_name')} has no betas, so DDIM does not apply to it")
        kind = config.get("prediction_type", "epsilon")
        self._velocity = check_choice("prediction_type", kind, ("epsilon", "v_prediction")) == "v_prediction"
        self._settings = {name: config[name] for name in SETTINGS if name in config}
        self.config = self._settings | {"prediction_type": kind}
        # How many the network may be told: `steps_offset` can push the last one past the trained ones.
        self.timesteps: int = config.get("num_train_timesteps", 1000) + config.get("steps_offset", 0)

    def levels(self, steps: int) -> list[Level]:
        """The clean level, then `steps` ever noisier ones. Both directions walk this one list."""
        from diffusers import DDIMScheduler

        try:
            scheduler = DDIMScheduler(**self._settings)
        except NotImplementedError as error:
            raise ValueError(str(error)) from None
        most = len(scheduler.betas) - (scheduler.config.timestep_spacing == "leading" and scheduler.config.steps_offset)
        scheduler.set_timesteps(check_int("num_inference_steps", steps, 1, most))
        timesteps = scheduler.timesteps[:steps].tolist()  # Rounding gives trailing spacing one too many at times.
        noisy = [Level(t, float(scheduler.alphas_cumprod[min(t, len(scheduler.betas) - 1)])) for t in timesteps[::-1]]
        return [Level(0, float(scheduler.final_alpha_cumprod)), *noisy]

    def inversion(self, steps: int, timestep: str = "source") -> list[Step]:
        """Algorithm 1 tells the network the timestep that a step leaves; diffusers tells it the destination."""
        leaves = check_choice("inversion_timestep", timestep, ("source", "destination")) == "source"
        return [Step((a if leaves else b).timestep, self._scales(a, b)) for a, b in pairwise(self.levels(steps))]

    def denoising(self, steps: int) -> list[Step]:
        return [Step(a.timestep, self._scales(a, b)) for a, b in pairwise(self.levels(steps)[::-1])]

    def _scales(self, start: Level, end: Level) -> tuple[float, float]:
        signal, noise = math.sqrt(start.alpha_bar), math.sqrt(1 - start.alpha_bar)
        new_signal, new_noise = math.sqrt(end.alpha_bar), math.sqrt(1 - end.alpha_bar)
        if self._velocity:
            return new_signal * signal + new_noise * noise, new_noise * signal - new_signal * noise
        if not signal:
            raise ValueError("the schedule ends in pure noise, from which an epsilon model cannot find the picture")
        return new_signal / signal, new_noise - new_signal * noise / signal
