"""The 3x3 convolution, and the other C++ operators of networks at any size, against float64."""

import pytest
import torch
from cov_kernels import Norm
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ..conftest import instruction_sets, operators
from ..helpers import relative_error
from .buffers import poisoned

BACKENDS = ["torch", *instruction_sets()]


def convolved(ops, x, filters, bias, scale):
    out = poisoned(ops, len(x), scale * x.shape[1], scale * x.shape[2], len(filters))
    ops.convolve(x, ops.pack([filters.flatten(1)]), bias, out)
    return out


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(BACKENDS),
    st.tuples(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.integers(1, 100)),
    st.tuples(st.integers(1, 200), st.booleans(), st.sampled_from([1, 2])),
)
def test_convolve_at_any_size(backend, shape, case):
    outputs, biased, scale = case
    x, filters = torch.randn(shape), torch.randn(outputs, shape[3], 3, 3) / (9 * shape[3]) ** 0.5
    bias = torch.randn(outputs) if biased else None
    enlarged = x.double().repeat_interleave(scale, 1).repeat_interleave(scale, 2)
    patches = functional.pad(enlarged, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
    expected = patches.flatten(3) @ filters.double().flatten(1).T + (bias if biased else 0)
    # Winograd's transforms cancel large terms, which costs about a digit. The outputs' variance is 1.
    assert (convolved(operators(backend), x, filters, bias, scale) - expected).abs().max() < 6e-5


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_picture_has_the_same_bits_in_any_batch(instruction_set):
    ops, x, filters = operators(instruction_set), torch.randn(5, 13, 10, 40), torch.randn(70, 40, 3, 3)
    assert torch.equal(convolved(ops, x, filters, None, 1)[3:4], convolved(ops, x[3:4], filters, None, 1))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(BACKENDS), st.tuples(st.integers(1, 3), st.integers(8, 600)), st.integers(1, 9), st.integers(1, 9)
)
def test_group_norm_and_add_bias_at_any_size(backend, shape, groups, size):
    ops, x, (shift, *norm) = operators(backend), torch.randn(*shape, groups * size), torch.randn(3, groups * size)
    out = poisoned(ops, *x.shape)
    ops.group_norm(x, shift, Norm(*norm, 1e-5, groups), True, out)
    ops.add_bias(out, x, shift)
    shifted = x.double() + shift
    normed = functional.group_norm(shifted.mT, groups, *(part.double() for part in norm)).mT
    assert relative_error(out, functional.silu(normed) + shifted) < 3e-6


@pytest.mark.skipif(not instruction_sets(), reason="the C++ extension is not built")
def test_wrong_pictures_are_refused():
    ops, x = operators(None), torch.ones(1, 4, 4, 2)
    filters = ops.pack([torch.ones(2, 18)])
    for arguments, message in [
        ((x, filters, None, torch.ones(1, 8, 7, 2)), "out has shape"),
        ((x, filters, torch.ones(3), x.clone()), "bias has shape"),
        ((x, ops.pack([torch.ones(2, 9)]), None, x.clone()), "rows of 18 has shape"),
        ((x, ops.pack([torch.ones(2, 18).half()]), None, x.clone()), "must be float32"),
        ((x, filters, None, x), "in place"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.convolve(*arguments)
    with pytest.raises(ValueError, match="must divide"):
        ops.group_norm(x[0], None, Norm(torch.ones(2), torch.ones(2), 1e-5, 3), False, x[0].clone())
