"""Chain-of-Vision from a photo to its answer."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NoReturn, Unpack

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from .chain_maker import ChainMaker
from .checks import check_choice, check_int
from .devices import Device, Precision, pick_device
from .diffusion.chain import Chain
from .diffusion.settings import ChainSettings
from .drawing import Drawing, Query, draw
from .files import PathLike
from .images import ImageLike, load_image
from .lvm.checkpoint import Checkpoint
from .lvm.decoder import Decoder
from .lvm.lora import Adapter
from .parts import Backends, Loras, Parts, backend_of
from .request import Options, Request
from .result import Result
from .runtimes.folder import open_part
from .scheduler import Job, Scheduler
from .source import Source
from .tuned import TASK_FILE, TaskSettings, open_adapter

Tasks = dict[str, tuple[TaskSettings, Adapter | None]]  # An export has its one adapter merged in.
BAR = "{l_bar}{bar}| {elapsed}<{remaining}"
FREED = ("_scheduler", "_chains", "_tasks", "decoder", "tokenizer")


class Pipeline:
    """One serves any number of threads and coroutines. Calls that arrive together are batched, and each gets the answer
    that it would get alone."""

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
        self._scheduler = Scheduler(partial(draw, decoder, chains.tokenizer), decoder.clear_cache)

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

    async def call_async(self, query: ImageLike, task: str | None = None, **options: Unpack[Options]) -> Result:
        """The same for asyncio. It never blocks the event loop, and cancelling it stops its work."""

        def prepare() -> Job:
            adapter, request = self._request(task, options)
            return _job(next(self._read([query])), self._drawing(adapter, request), request, request.callback)

        job = await asyncio.to_thread(prepare)
        self._scheduler.submit([job])
        return await asyncio.wrap_future(job.future)

    def batch(self, queries: Iterable[ImageLike], task: str | None = None, **options: Unpack[Options]) -> list[Result]:
        """Each query gets the answer that it would get alone. All are read before any work starts."""
        adapter, request = self._request(task, options)
        read = list(self._read(queries))
        return list(self._run(read, adapter, request, len(read)))

    def stream(
        self, queries: Iterable[ImageLike], task: str | None = None, **options: Unpack[Options]
    ) -> Iterator[Result]:
        """`batch` for any number of queries: it reads them as it goes, so memory stays flat."""
        return self._run(self._read(queries), *self._request(task, options), None)

    def warmup(self, tasks: Iterable[str] | None = None, batch_sizes: Iterable[int] = (1,)) -> None:
        """Compile the kernels and set memory aside now, so that the first calls are as fast as the later ones."""
        blank = Image.new("RGB", self.tokenizer.preprocess.size, "grey")
        sizes = sorted((check_int("a batch size", size, 1) for size in batch_sizes), reverse=True)
        named: list[str | None] = list(self.tasks if tasks is None else [tasks] if isinstance(tasks, str) else tasks)
        for task in named or [None]:
            examples = [Chain([blank] * 4)] if task is None else None
            for size in sizes:  # The largest first, since a cache that grows is made anew.
                self.batch([blank] * size, task, examples=examples, batch_size=size)

    def close(self) -> None:
        """Wait for the calls under way, then free the models. Later calls raise ValueError."""
        if scheduler := vars(self).get("_scheduler"):
            scheduler.close()
            for name in FREED:
                vars(self).pop(name, None)
            torch.cuda.empty_cache()

    def __getattr__(self, name: str) -> NoReturn:
        if name in FREED:
            raise ValueError("the pipeline is closed")
        raise AttributeError(f"Pipeline has no attribute {name!r}")

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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

    def _read(self, queries: Iterable[ImageLike]) -> Iterator[Query]:
        if isinstance(queries, str | bytes | os.PathLike | Image.Image) or not isinstance(queries, Iterable):
            raise ValueError(f"queries must be a list of images, not {queries!r:.60}")
        images = map(load_image, queries)
        return (Query(self.tokenizer.preprocess.resize(image), image.size) for image in images)

    def _run(
        self, queries: Iterable[Query], adapter: Adapter | None, request: Request, count: int | None
    ) -> Iterator[Result]:
        remaining, drawing, finished = iter(queries), None, 0
        while group := list(islice(remaining, request.batch_size)):
            drawing = replace(drawing, example_seconds=0.0) if drawing else self._drawing(adapter, request)
            shares, hidden = [0.0] * len(group), None if request.bars else True
            with tqdm(desc="drawing", total=1, bar_format=BAR, disable=hidden, leave=False) as bar:

                def report(index: int, share: float, shares: list[float] = shares, finished: int = finished) -> None:
                    shares[index] = share
                    bar.update(sum(shares) / len(shares) - bar.n)
                    if request.callback:
                        request.callback((finished + sum(shares)) / count if count else sum(shares) / len(shares))

                jobs = [_job(query, drawing, request, partial(report, index)) for index, query in enumerate(group)]
                results = self._scheduler.run(jobs)
            finished += len(group)
            yield from results

    def _drawing(self, adapter: Adapter | None, request: Request) -> Drawing:
        started, examples = time.perf_counter(), request.examples
        if isinstance(examples, Tensor):
            prefix = examples.flatten()
        else:
            kept = partial(self._chains.kept, settings=request.chains, progress=request.bars)
            codes = [self._chains.codes(each if isinstance(each, Chain) else kept(each)) for each in examples]
            prefix = torch.cat([torch.empty(0, dtype=torch.int64), *codes])
        frames, seconds = request.chains.num_intermediates + 1, time.perf_counter() - started
        return Drawing(prefix, frames, adapter, request.sampling, request.window, seconds)


def _job(query: Query, drawing: Drawing, request: Request, progress: Callable[[float], object] | None) -> Job:
    return Job((query, drawing), drawing.kind, request.batch_size, progress)


def _open_tasks(lora: Loras, checkpoint: Checkpoint) -> Tasks:
    folders = [] if lora is None else [lora] if isinstance(lora, str | os.PathLike) else lora
    named = folders.items() if isinstance(folders, Mapping) else [(None, folder) for folder in folders]
    tasks: Tasks = {}
    for name, folder in named:
        settings, adapter = open_adapter(folder, checkpoint)
        name = name or settings.name
        if name in tasks:
            raise ValueError(f"two adapters are for the task {name!r}; give lora as a dict, with a name for each")
        tasks[name] = settings, adapter
    return tasks
