"""The operators inside UNets and autoencoders, against float64."""

import pytest
import torch
from cov_kernels import Norm
from torch.nn import functional

from ..helpers import relative_error
from .buffers import TOLERANCE, poisoned


@pytest.fixture
def random(ops, dtype):
    return lambda *shape: torch.randn(shape).to(ops.device, ops.activation_dtype(dtype))


@pytest.mark.parametrize(
    ("batch", "pixels", "channels", "groups"), [(2, 64, 320, 32), (1, 700, 120, 4), (3, 35, 6, 3), (1, 1100, 16, 1)]
)
@pytest.mark.parametrize("in_resnet", [False, True])
def test_group_norm(ops, random, batch, pixels, channels, groups, in_resnet):
    x, norm = random(batch, pixels, channels) + random(channels), Norm(*random(2, channels), 0.01, groups)
    shift, out = random(channels) if in_resnet else None, poisoned(ops, *x.shape, dtype=x.dtype)
    ops.group_norm(x, shift, norm, in_resnet, out)
    shifted = x.double() + (shift if in_resnet else 0)
    expected = functional.group_norm(shifted.mT, groups, norm.weight.double(), norm.bias.double(), 0.01).mT
    assert relative_error(out, functional.silu(expected) if in_resnet else expected) < TOLERANCE[x.dtype]


def test_group_norm_keeps_a_small_variance_under_a_large_mean(ops):
    x, out = 300 + torch.randn(1, 900, 64, device=ops.device), poisoned(ops, 1, 900, 64)
    ops.group_norm(x, None, Norm(x.new_ones(64), x.new_zeros(64), 1e-6, 4), False, out)
    assert relative_error(out, functional.group_norm(x.double().mT, 4, eps=1e-6).mT) < 1e-4


@pytest.mark.parametrize("shape", [(2, 9, 320), (1, 3, 2100), (1, 130, 7)])
@pytest.mark.parametrize("updated", [False, True])
def test_layer_norm(ops, random, shape, updated):
    residual, update, norm = random(*shape) + 2, random(*shape), Norm(*random(2, shape[2]), 0.01)
    total, out = residual + update if updated else residual.clone(), poisoned(ops, *shape, dtype=residual.dtype)
    ops.layer_norm(update if updated else None, residual, norm, out)
    assert torch.equal(residual, total)
    expected = functional.layer_norm(total.double(), shape[2:], norm.weight.double(), norm.bias.double(), 0.01)
    assert relative_error(out, expected) < TOLERANCE[out.dtype]


@pytest.mark.parametrize("size", [1280, 37])
def test_geglu(ops, random, size):
    x = 2 * random(2, 5, 2 * size)
    out = poisoned(ops, 2, 5, size, dtype=x.dtype)
    ops.geglu(x, out)
    assert relative_error(out, x[..., :size].double() * functional.gelu(x[..., size:].double())) < TOLERANCE[x.dtype]


@pytest.mark.parametrize("size", [320, 3])
@pytest.mark.parametrize("skipped", [False, True])
def test_add_bias(ops, random, size, skipped):
    x, skip, bias = random(2, 11, size), random(2, 11, size), random(size)
    expected = x.double() + bias + skip * skipped
    ops.add_bias(x, skip if skipped else None, bias)
    assert relative_error(x, expected) < TOLERANCE[x.dtype]
