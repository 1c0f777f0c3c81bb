"""Chain-of-Vision from a photo to its answer."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Unpack

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from .chain_maker import ChainMaker
from .checks import check_choice
from .devices import Device, Precision, pick_device
from .diffusion.chain import Chain
from .diffusion.settings import ChainSettings
from .files import PathLike
from .images import ImageLike, load_image
from .lvm.checkpoint import Checkpoint
from .lvm.config import FRAME
from .lvm.decoder import Decoder
from .lvm.lora import Adapter
from .parts import Backends, Loras, Parts, backend_of
from .request import Options, Request
from .result import Result
from .runtimes.folder import open_part
from .source import Source
from .tuned import TASK_FILE, TaskSettings

Tasks = dict[str, tuple[TaskSettings, Adapter | None]]  # An export has its one adapter merged in.


@dataclass(frozen=True)
class _Query:
    frame: Image.Image
    size: tuple[int, int]


class Pipeline:
    """Calls from several threads take turns at the decoder."""

    def __init__(
        self,
        decoder: Decoder,
        chains: ChainMaker,
        tasks: Tasks,
        default_task: str | None = None,
    ) -> None:
        self.decoder, self.tokenizer = decoder, chains.tokenizer
        self.backend, self.device = decoder.backend, decoder.device
        self.tasks, self.default_task = tuple(tasks), default_task
        self._chains, self._tasks = chains, tasks
        self._lock = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike | None = None,
        tokenizer: PathLike | None = None,
        lora: Loras = None,
        diffusion: PathLike | None = None,
        device: Device = None,
        backend: Backends = "auto",
        precision: str | None = None,
        cache_precision: str | None = None,
    ) -> "Pipeline":
        """With no `model`, the bundled one.

        `lora` is an adapter's folder, a list of them, or a dict of them by task name. A single one is also the task
        of calls that name none. `diffusion` is opened when a chain is first built. `backend` may be a dict, with one
        for the `decoder`, the `tokenizer` and the `diffusion`.
        """
        formats, parts, device = (
            Precision(precision, cache_precision),
            Parts.find(model, tokenizer, diffusion),
            pick_device(device),
        )
        source, chosen = Source(parts.decoder), backend_of("decoder", backend)
        ops, export = open_part(source, "decoder", chosen, device, precision)
        chains = ChainMaker(parts, device, backend, precision)
        codes, fingerprint = chains.tokenizer.num_codes, chains.tokenizer.fingerprint()
        if export:
            decoder = Decoder.from_pretrained(parts.decoder, lora, device, chosen, precision, codes, cache_precision)  # type: ignore[arg-type]
            merged = [TaskSettings.read(Source(export.folder))] if (export.folder / TASK_FILE).exists() else []
            tasks: Tasks = {settings.name: (settings, None) for settings in merged}
            default = next(iter(tasks), None)
        else:
            checkpoint = Checkpoint(source)
            given = _open_tasks(lora, checkpoint)
            tasks = _open_tasks(parts.tasks, checkpoint) | given
            default = next(iter(given)) if len(given) == 1 else None
            if len(tasks) > len(given) or len(given) > 1:
                checkpoint.keep_in_memory()  # Calls will change adapters, and should not need the files for it.
            decoder = Decoder(checkpoint, given[default][1] if default else None, ops, formats, codes)

        if codes > decoder.config.vocabulary:
            raise ValueError(f"the tokenizer has {codes} codes, and the model only {decoder.config.vocabulary} ids")
        for settings, adapter in tasks.values():
            settings.require_codebook(fingerprint, adapter.source if adapter else source, parts.tokenizer)
        return cls(decoder, chains, tasks, default)

    def __call__(self, query: ImageLike, task: str | None = None, **options: Unpack[Options]) -> Result:
        """Draw the intermediates and the answer for one picture, following a task or `examples=[(source, target)]`."""
        return self.batch([query], task, **options)[0]

    def batch(self, queries: Iterable[ImageLike], task: str | None = None, **options: Unpack[Options]) -> list[Result]:
        """Each query gets the answer that it would get alone. All are read before any work starts."""
        adapter, request = self._request(task, options)
        return list(self._run(list(self._read(queries)), adapter, request))

    def stream(
        self, queries: Iterable[ImageLike], task: str | None = None, **options: Unpack[Options]
    ) -> Iterator[Result]:
        """`batch` for any number of queries: it reads them as it goes, so memory stays flat."""
        return self._run(self._read(queries), *self._request(task, options))

    def interpolate(
        self,
        source: ImageLike,
        target: ImageLike,
        num_intermediates: int = 2,
        num_inference_steps: int = 50,
        method: str = "slerp",
    ) -> Chain:
        """The chain that the pair would become as an example, at the tokenizer's size."""
        settings = ChainSettings(num_intermediates, method, num_inference_steps)
        chain = self._chains.kept((load_image(source), load_image(target)), settings)
        return Chain([frame.copy() for frame in chain.frames])

    def _request(self, task: str | None, options: Options) -> tuple[Adapter | None, Request]:
        task = self.default_task if task is None else check_choice("task", task, self.tasks)
        settings, adapter = (TaskSettings(""), None) if task is None else self._tasks[task]
        request = Request.check(settings, options, self.decoder)
        if task is None and options.get("examples") is None:
            raise ValueError(
                f"give examples=[(source, target)], or one of the tasks: {', '.join(self.tasks) or '(none)'}"
            )
        return adapter, request

    def _read(self, queries: Iterable[ImageLike]) -> Iterator[_Query]:
        if isinstance(queries, str | bytes | os.PathLike | Image.Image) or not isinstance(queries, Iterable):
            raise ValueError(f"queries must be a list of images, not {queries!r:.60}")
        images = map(load_image, queries)
        return (_Query(self.tokenizer.preprocess.resize(image), image.size) for image in images)

    def _run(self, queries: Iterable[_Query], adapter: Adapter | None, request: Request) -> Iterator[Result]:
        remaining, prefix = iter(queries), None
        while group := list(islice(remaining, request.batch_size)):
            started = time.perf_counter()
            prefix = self._prefix(request) if prefix is None else prefix
            yield from self._answer(group, prefix, adapter, request, time.perf_counter() - started)

    def _prefix(self, request: Request) -> Tensor:
        if isinstance(request.examples, Tensor):
            return request.examples.flatten()
        chains = [
            example if isinstance(example, Chain) else self._chains.kept(example, request.chains, request.progress)
            for example in request.examples
        ]
        return self._chains.encode(chains).flatten() if chains else torch.empty(0, dtype=torch.int64)

    def _answer(
        self, queries: list[_Query], prefix: Tensor, adapter: Adapter | None, request: Request, example_seconds: float
    ) -> list[Result]:
        started = time.perf_counter()
        codes = self.tokenizer.encode([query.frame for query in queries])
        prompt = torch.cat([prefix.expand(len(queries), -1), codes], 1)
        encoded = time.perf_counter()

        count = (request.chains.num_intermediates + 1) * FRAME
        hidden = None if request.progress else True
        with (
            self._lock,
            tqdm(desc="drawing", total=count * len(queries), unit="code", disable=hidden, leave=False) as bar,
        ):
            self.decoder.use_adapter(adapter)
            drawn = self.decoder.run(prompt, count, request.sampling, request.window, bar.update)

        generated = time.perf_counter()
        tokens = drawn.tokens.view(len(queries), -1, FRAME)
        chains = [self.tokenizer.decode(frames) for frames in tokens]
        images = [
            self.tokenizer.preprocess.restore(f[-1], query.size) for f, query in zip(chains, queries, strict=True)
        ]
        timings = {
            "examples": example_seconds,
            "encode": encoded - started,
            "prefill": drawn.prefill_seconds,
            "generate": drawn.decode_seconds,
            "decode": time.perf_counter() - generated,
        }
        return [
            Result(image, frames, row.numpy().copy(), query.frame, drawn.passes, dict(timings))
            for image, frames, row, query in zip(images, chains, tokens, queries, strict=True)
        ]


def _open_tasks(lora: Loras, checkpoint: Checkpoint) -> Tasks:
    folders = [] if lora is None else [lora] if isinstance(lora, str | os.PathLike) else lora
    named = folders.items() if isinstance(folders, Mapping) else [(None, folder) for folder in folders]
    tasks: Tasks = {}
    for name, folder in named:
        source = Source(folder)
        settings = TaskSettings.read(source)
        name = name or settings.name
        if name in tasks:
            raise ValueError(f"two adapters are for the task {name!r}; give lora as a dict, with a name for each")
        tasks[name] = settings, Adapter(source, checkpoint.config)
    return tasks
