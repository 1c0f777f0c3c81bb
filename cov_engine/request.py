"""A call's options, checked before any work and completed from its task's settings."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

from torch import Tensor

from .chain_maker import Pair
from .checks import check_int
from .diffusion.chain import Chain
from .diffusion.interpolator import check_pair
from .diffusion.settings import ChainSettings
from .images import ImageLike, load_image
from .lvm.decoder import Decoder, check_window
from .lvm.sampling import Sampling
from .prompt import check_fit
from .tuned import TaskSettings

Example = Chain | tuple[ImageLike, ImageLike]

BATCH_SIZE = {"cpu": 8, "cuda": 64}  # The decoder takes fewer at once if they do not fit in memory.
SAMPLING = ("temperature", "top_k", "top_p", "seed")


class Options(TypedDict, total=False):
    """Leaving one out, or None, means the task's setting."""

    examples: Sequence[Example] | None  # (source, target) pairs or Chains. A pair's chain is built once and kept.
    num_intermediates: int | None  # Frames drawn before the answer; 2 unless the task or the Chains say otherwise.
    temperature: float | None  # 0 is greedy.
    top_k: int | None
    top_p: float | None
    seed: int | None
    window: int | None  # Tokens checked in one pass, 1 to 64; None adapts. It changes the speed, not the answer.
    batch_size: int | None  # The most queries decoded together: 8 on a CPU and 64 on a GPU.
    progress: bool | Callable[[float], object]  # Bars on a terminal, or a function that is told the share done.


@dataclass(frozen=True)
class Request:
    examples: Tensor | list[Chain | Pair]  # A task's stored codes, or the caller's pictures.
    chains: ChainSettings
    sampling: Sampling
    window: int | None
    batch_size: int
    bars: bool
    callback: Callable[[float], object] | None

    @classmethod
    def check(cls, task: TaskSettings, options: Options, decoder: Decoder) -> "Request":
        if unknown := sorted(set(options) - set(Options.__annotations__)):
            raise TypeError(f"{unknown[0]} is not one of the options: {', '.join(Options.__annotations__)}")
        given = options.get("examples")
        if given is not None and not isinstance(given, list | tuple):
            raise ValueError(f"examples must be a list of (source, target) pairs or Chains, not {given!r:.60}")
        examples = [example if isinstance(example, Chain) else check_pair(example) for example in given or ()]
        stored = task.examples if given is None else None

        lengths = [len(example.frames) - 2 for example in examples if isinstance(example, Chain)]
        tuned = [task.chains.num_intermediates] if task.chains else []
        wanted = options.get("num_intermediates")
        count = check_int("num_intermediates", [*lengths, *tuned, 2][0] if wanted is None else wanted, 0)
        check_fit(len(examples if stored is None else stored), count, decoder.config.max_positions)
        if set(lengths) - {count}:
            raise ValueError(f"the example chains have {lengths} intermediates, and all must have {count}")
        if set(tuned) - {count}:
            raise ValueError(f"the task {task.name!r} was tuned with num_intermediates={tuned[0]}, not {count}")

        batch_size, progress = options.get("batch_size"), options.get("progress")
        chosen: dict = {name: value for name, value in options.items() if name in SAMPLING and value is not None}
        return cls(
            [_read(example) for example in examples] if stored is None else stored,
            task.chains or ChainSettings(count),
            dataclasses.replace(task.sampling, **chosen),
            check_window(options.get("window")),
            BATCH_SIZE[decoder.device.type] if batch_size is None else check_int("batch_size", batch_size, 1),
            bool(progress) and not callable(progress),
            progress if callable(progress) else None,
        )


def _read(example: Example) -> Chain | Pair:
    if isinstance(example, Chain):
        return Chain([load_image(frame) for frame in example.frames])
    return load_image(example[0]), load_image(example[1])
