"""A trace of one sentence or one chain, and the kernels of one of its passes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from cov_kernels import PAGE, load_operators

from ..devices import DTYPES, Precision, running_on
from ..diffusion.fusing import fuse
from ..files import replacing
from ..lvm.cache import KVCache, plan_pages
from ..lvm.config import FRAME
from ..lvm.model import Model
from ..lvm.sampling import Sampling
from .ceilings import Ceilings
from .chains import noise_pictures
from .models import new_prompts, open_decoder, open_interpolator, stable_diffusion
from .roofline import Kernel, Recorder
from .sentences import SENTENCES, Sentence
from .settings import Settings

TRACED_TOKENS = 64  # Further passes would look the same, and only make the file large.


def _trace(run: Callable[[], object], path: Path) -> None:
    run()
    with torch.profiler.profile() as profile:
        run()
    with replacing(path) as partial_path:
        profile.export_chrome_trace(str(partial_path))


def record_pass(model: Model, sentence: Sentence, batch: int, width: int) -> Recorder:
    """A pass half-way through generating."""
    device, position, example = model.ops.device, sentence.prompt + sentence.new // 2, sentence.prompt - FRAME
    table = plan_pages(model, batch, position + width, example)
    cache = KVCache(model, int(table.max()) + 1, table.shape[1])
    tokens = torch.randint(model.config.vocabulary, (batch, position + width), dtype=torch.int32)
    tokens[:, :example] = tokens[0, :example].clone()
    cache.prefill(tokens[:, :position], table, example)  # Zeros would run faster than real keys and values.
    positions, shared = (
        tokens.new_full((count,), value, device=device) for count, value in ((batch, position), (1, example // PAGE))
    )
    sequences = cache.sequences(tokens.to(device), positions, table.to(device), shared if batch > 1 else None)
    recorder, logits = Recorder(model.ops), torch.empty(batch * width, model.config.vocabulary, device=device)
    model.forward(recorder.as_operators(), sequences, model.activations(batch * width), logits)
    return recorder


def profile_decoder(settings: Settings, window: int, ceilings: Ceilings, trace: Path) -> list[Kernel]:
    (model,), (weights,), (batch,), (name,) = settings.models, settings.precisions, settings.batches, settings.sentences
    decoder = open_decoder(model, settings.device, settings.backend, Precision(weights, settings.cache_precision))
    prompts = partial(new_prompts, SENTENCES[name], batch, decoder.num_codes)
    _trace(lambda: decoder.run(prompts(), TRACED_TOKENS, Sampling(), window), trace)
    decoder.clear_cache()
    with running_on(settings.device):
        return record_pass(decoder.model, SENTENCES[name], batch, window).kernels(ceilings)


def profile_chain(settings: Settings, ceilings: Ceilings, trace: Path) -> list[Kernel]:
    """The kernels are those of one UNet call, at batch 2."""
    source, target = noise_pictures(2, 512)
    _trace(
        partial(
            open_interpolator(settings.device, settings.backend, settings.network_precision),
            source,
            target,
            2,
            settings.steps,
        ),
        trace,
    )
    device, dtype = settings.device, DTYPES[settings.network_precision]
    recorder, (unet, _, context) = Recorder(load_operators(settings.backend, device)), stable_diffusion(device, dtype)
    fuse(unet, recorder.as_operators(), 1000, context)
    latents = torch.randn(2, 4, 64, 64, device=device).to(dtype, memory_format=torch.channels_last)
    timestep = torch.tensor(500, device=device)
    with torch.accelerator.device_index(device.index):
        with recorder:
            unet(latents, timestep, context.expand(2, -1, -1))
        return recorder.kernels(ceilings)
