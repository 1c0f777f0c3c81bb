"""What only a real GPU can show. The kernel and decoder tests also run on one when it is there."""

import dataclasses

import numpy as np
import pytest
import torch
from cov_kernels import load_operators

from cov_engine import Decoder, Interpolator, Pipeline
from cov_engine.devices import Precision
from cov_engine.graphs import replayed
from cov_engine.lvm.as_transformers import as_transformers
from cov_engine.lvm.checkpoint import RandomWeights
from cov_engine.lvm.config import SHAPES

from .helpers import darken, greedy, llama, photo, pixels, psnr, relative_error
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


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "fp8"])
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


@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "int4"])
def test_the_window_changes_no_token_even_among_near_ties(precision):
    decoder, prompt = Decoder.random("lvm-300m", "cuda", precision=precision), torch.randint(8192, (2, 300))
    prompt[1, :200] = prompt[0, :200]
    answers = []
    for window in (1, 5, 32, 64, None):
        decoder.clear_cache()
        answers.append(decoder.generate(prompt, 160, 0.2, window=window))
    assert len(answers[0].unique()) > 25
    assert all(torch.equal(answer, answers[0]) for answer in answers)


def test_a_layer_is_six_launches():
    decoder, prompt = Decoder.random("lvm-300m", "cuda"), torch.randint(8192, (1, 1))
    decoder.generate(prompt, 2, window=1)
    with torch.profiler.profile() as profile:
        decoder.generate(prompt, 1, window=1)
    ours = [event for event in profile.events() if event.name.endswith("_kernel") and "::" not in event.name]
    assert len(ours) == 6 * decoder.config.layers + 4


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 4e-3), ("bf16", 3e-2)])
def test_real_sizes_equal_transformers(precision, tolerance):
    """Two layers of each of the paper's shapes, through the plans for prefill and for decoding."""
    for shape in SHAPES.values():
        device = torch.device("cuda:0")
        weights = RandomWeights(dataclasses.replace(shape, layers=2), device, 0)
        decoder = Decoder(weights, None, load_operators("triton", device), Precision(precision), None)
        oracle = as_transformers(weights, device, torch.float32, torch.float32).requires_grad_(False)
        for length in (1, 31, 64, 200, 700):
            tokens = torch.randint(8192, (1, length), device=device)
            assert relative_error(decoder.logits(tokens), oracle(tokens).logits) < tolerance


def test_a_batch_too_large_for_the_memory_is_taken_in_parts():
    decoder, prompt = Decoder.random("lvm-300m", "cuda"), torch.randint(8192, (40, 600))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1e9  # The whole batch's cache is 2.5 GB.
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert decoder.generate(prompt, 8, window=1).shape == (40, 8)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_callers_own_graphs_can_be_captured_afterwards():
    Decoder.random("lvm-300m", "cuda").generate(torch.zeros(1, 1, dtype=torch.int64), 2)
    graph, out = torch.cuda.CUDAGraph(), torch.zeros(99, device="cuda")
    with torch.cuda.graph(graph):
        out.normal_()
    graph.replay()
    assert out.std() > 0.5


def test_a_replayed_function_follows_its_inputs_through_more_shapes_than_are_kept():
    double = replayed(lambda x, y: 2 * x + y, torch.device("cuda"))
    given = [torch.randn(2, size % 6 + 1, device="cuda") for size in (*range(14), 1, 1)]
    answers = [double(*each) for each in given]
    assert all(torch.equal(answer, 2 * x + y) for answer, (x, y) in zip(answers, given, strict=True))


def test_the_batch_changes_no_token_either():
    decoder, prompt = Decoder.random("lvm-300m", "cuda"), torch.randint(8192, (20, 330))
    prompt[:, :200] = prompt[0, :200].clone()
    together = decoder.generate(prompt, 100, 0.2)
    for row in (0, 7):
        assert torch.equal(decoder.generate(prompt[row, None], 100, 0.2)[0], together[row])
