"""Each operator at the 300M model's sizes, on the fastest backend and on the reference: `pytest benchmarks`."""

import pytest
import torch
from cov_kernels import Cache, Norm, load_operators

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


def stream_of(ops, rows):
    stream, norm = ops.new_stream(rows, 1024, ops.activation_dtype(torch.float16), 1e-6), random(ops, 1024).float()
    ops.start_stream(ints(ops, [range(rows)]), ints(ops, [0]), ops.pack([matrix(ops, rows, 1024)]), norm, stream)
    return stream, norm


def matrix(ops, *shape):
    return random(ops, *shape, dtype=torch.float16) / 32


@ROWS
@pytest.mark.parametrize("format", [None, "int8", "fp8", "int4"])
def test_project(measure, ops, rows, format):
    if format not in (None, *ops.formats):
        pytest.skip(f"the {ops.name} backend has no {format}")
    weights = [ops.pack(matrix(ops, 2, 2688, 1024).unbind(), None, True, format) for _ in range(COPIES)]
    (stream, _), out = stream_of(ops, rows), random(ops, rows, 2688)
    measure(lambda ops: [ops.project(stream, weight, out) for weight in weights])


@ROWS
def test_project_heads(measure, ops, rows):
    weights = [ops.pack_heads(matrix(ops, 3, 1024, 1024).unbind(), None, 128, None) for _ in range(COPIES)]
    cache, angles = Cache(*ops.new_pages(1, 8, 128, torch.float16), ints(ops, [[0]])), random(ops, 64, 64).float()
    out, positions, rotation = random(ops, rows, 3072), ints(ops, [0]), torch.cat([angles.cos(), angles.sin()], 1)
    stream, _ = stream_of(ops, rows)
    measure(lambda ops: [ops.project_heads(stream, weight, positions, rotation, cache, out) for weight in weights])


@ROWS
def test_project_back(measure, ops, rows):
    weights, x = [ops.pack([matrix(ops, 1024, 2688)]) for _ in range(COPIES)], random(ops, rows, 2688)
    stream, norm = stream_of(ops, rows)
    measure(lambda ops: [ops.project_back(x, weight, norm, stream) for weight in weights])


@ROWS
def test_attention(measure, ops, rows):
    caches = [Cache(*ops.new_pages(17, 8, 128, torch.float16), ints(ops, [range(17)])) for _ in range(COPIES)]
    qkv, positions, out = random(ops, rows, 3072), ints(ops, [1000]), random(ops, rows, 1024)
    measure(lambda ops: [ops.attention(qkv, positions, cache, out) for cache in caches])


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


@pytest.mark.parametrize("operator", ["group_norm", "layer_norm", "geglu", "add_bias"])
def test_a_unets_operator(measure, ops, operator):
    """At the size of Stable Diffusion's first level."""
    (x, skip, out), (weight, bias) = random(ops, 3, 2, 4096, 320), random(ops, 2, 320)
    arguments = {
        "group_norm": (x, bias, Norm(weight, bias, 1e-5, 32), True, out),
        "layer_norm": (skip, x, Norm(weight, bias, 1e-5), out),
        "geglu": (random(ops, 2, 4096, 640), out),
        "add_bias": (x, skip, bias),
    }[operator]
    measure(lambda ops: getattr(ops, operator)(*arguments))
