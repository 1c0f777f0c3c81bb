"""What only a real GPU can show. The kernel and decoder tests also run on one when it is there."""

import numpy as np
import pytest
import torch

from cov_engine import Decoder, Interpolator, Pipeline

from .helpers import darken, greedy, llama, photo, pixels, psnr
from .tiny_diffusion import stable_diffusion

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def test_graph_replays_give_transformers_tokens_without_a_sync_for_each(tmp_path):
    model = llama(num_key_value_heads=2)
    model.save_pretrained(tmp_path)
    decoder = Decoder.from_pretrained(tmp_path, device="cuda")
    assert decoder.backend == "triton"
    for window in (1, 8, None, 1):
        prompt = torch.randint(203, (2, 70))
        assert torch.equal(decoder.generate(prompt, 40, window=window), greedy(model, prompt, 40))
    with torch.profiler.profile() as profile:
        decoder.generate(prompt, 40, window=1)
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 40
    assert calls.count("cudaStreamSynchronize") < 20


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_bundled_model(precision):
    pipe = Pipeline.from_pretrained(device="cuda", precision=precision)
    assert psnr(pipe(darken(photo()), "low_light").image, photo()) > 19
    assert psnr(pipe(darken(photo()), examples=[(darken(photo("coffee")), photo("coffee"))]).image, photo()) > 16


def test_stable_diffusion_chains_equal_the_cpus(tmp_path):
    stable_diffusion(tmp_path)
    chains = (
        Interpolator.from_pretrained(tmp_path, device)(photo(), photo("coffee"), 2, 4) for device in ("cpu", "cuda")
    )
    on_cpu, on_gpu = (pixels(chain.strip()) for chain in chains)
    assert np.abs(on_cpu - on_gpu).max() <= 3  # cuDNN's convolutions use TF32.
