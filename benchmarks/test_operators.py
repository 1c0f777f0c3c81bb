"""Each operator at the 300M model's sizes, on the fastest backend and on the reference: `pytest benchmarks`."""

import pytest
import torch
from cov_kernels import Cache, load_operators

from cov_engine.devices import pick_device

ROWS = pytest.mark.parametrize("rows", [1, 8, 64])
COPIES = 24  # Of a weight or a cache, so that they come from memory and not from the processor's own cache.


@pytest.fixture(params=["auto", "torch"])
def ops(request):
    return load_operators(request.param, pick_device(None))


@pytest.fixture
def measure(benchmark, ops, request):
    def run(steps):
        replay = ops.capture(steps)
        replay(2)
        benchmark.group = request.node.name.replace("auto", "").replace("torch", "")
        benchmark(lambda: (replay(1), ops.device.type == "cuda" and torch.cuda.synchronize()))

    return run


def random(ops, *shape, dtype=None):
    return torch.randn(shape, device=ops.device).to(dtype or ops.activation_dtype(torch.float16))


def ints(ops, values):
    return torch.tensor(values, dtype=torch.int32, device=ops.device)


@ROWS
def test_linear(measure, ops, rows):
    weights = [ops.pack(random(ops, 2, 2688, 1024, dtype=torch.float16).unbind(), gated=True) for _ in range(COPIES)]
    x, out = random(ops, rows, 1024), random(ops, rows, 2688)
    measure(lambda ops: [ops.linear(x, weight, out) for weight in weights])


@ROWS
def test_attention(measure, ops, rows):
    caches = [Cache(*ops.new_pages(17, 8, 128, torch.float16), ints(ops, [range(17)])) for _ in range(COPIES)]
    qkv, positions, out = random(ops, rows, 3072), ints(ops, [1000]), random(ops, rows, 1024)
    measure(lambda ops: [ops.attention(qkv, positions, cache, out) for cache in caches])


@ROWS
def test_rope_cache(measure, ops, rows):
    cache, angles = Cache(*ops.new_pages(1, 8, 128, torch.float16), ints(ops, [[0]])), random(ops, 64, 64).float()
    qkv, positions, rotation = random(ops, rows, 3072), ints(ops, [0]), torch.cat([angles.cos(), angles.sin()], 1)
    measure(lambda ops: ops.rope_cache(qkv, positions, rotation, cache))


@ROWS
def test_rms_norm(measure, ops, rows):
    (update, out), residual = random(ops, 2, rows, 1024), random(ops, rows, 1024).float()
    scale = residual[0].clone()
    measure(lambda ops: ops.rms_norm(update, residual, scale, 1e-6, out))


@ROWS
def test_sample(measure, ops, rows):
    logits, zero, out = random(ops, rows, 8192).float(), ints(ops, [0]), ints(ops, [0] * rows)
    seeds, settings = zero.long(), logits.new_tensor([[1, 50, 0.9]])
    measure(lambda ops: ops.sample(logits, 8192, zero, seeds, settings, out))


def test_nearest_code(measure, ops):
    vectors, codebook, out = (
        random(ops, 256, 64).float(),
        ops.pack_codebook(random(ops, 8192, 64)),
        ints(ops, [0] * 256),
    )
    measure(lambda ops: ops.nearest_code(vectors, codebook, out))


def test_slerp(measure, ops):
    (start, end), out = random(ops, 2, 1, 16384).float(), random(ops, 1, 2, 16384).float()
    fractions = start.new_tensor([1 / 3, 2 / 3])
    measure(lambda ops: ops.slerp(start, end, fractions, out))


def test_ddim_step(measure, ops):
    sample, prediction, out = random(ops, 3, 2, 16384).float()
    measure(lambda ops: ops.ddim_step(sample, prediction, (1.01, -0.1), out))
