import numpy as np
import pytest
import torch
from cov_kernels import Posterior
from scipy.spatial import geometric_slerp

from ..helpers import relative_error
from .buffers import poisoned

FRACTIONS = torch.tensor([0, 0.25, 0.7, 1])


def slerp(ops, start, end):
    out = poisoned(ops, len(start), len(FRACTIONS), start.shape[1])
    ops.slerp(start.to(ops.device), end.to(ops.device), FRACTIONS.to(ops.device), out)
    return out.cpu()


@pytest.mark.parametrize("size", [3, 2048, 5001])
def test_slerp_equals_scipy_at_every_angle(ops, size):
    basis = torch.linalg.qr(torch.randn(size, 2).double()).Q.T
    angles = torch.tensor([1e-4, 0.3, 1.57, 2.5, 3.1]).double()[:, None]
    start, end = basis[:1].repeat(5, 1), angles.cos() * basis[0] + angles.sin() * basis[1]
    expected = np.stack([geometric_slerp(a, b, FRACTIONS.double()) for a, b in zip(start, end, strict=True)])
    assert relative_error(slerp(ops, 40 * start.float(), 40 * end.float()), 40 * torch.tensor(expected)) < 5e-6


def test_slerp_does_not_normalise(ops):
    out = slerp(ops, torch.tensor([[2.0, 0]]), torch.tensor([[0, 5.0]]))[0]
    turns = FRACTIONS * torch.pi / 2
    assert relative_error(out, torch.stack([2 * turns.cos(), 5 * turns.sin()], 1)) < 1e-6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_slerp_is_a_straight_line_where_there_is_no_circle(ops):
    noise = torch.randn(1000)
    start = torch.stack([noise, noise, noise, noise, 0 * noise])
    end = torch.stack([noise, noise + 1e-7 * torch.randn(1000), -noise, 0 * noise, 0 * noise])
    assert relative_error(slerp(ops, start, end), start[:, None].lerp(end[:, None], FRACTIONS[:, None])) < 1e-6


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (3, 4, 64, 64)])
def test_ddim_step_in_place(ops, dtype, shape):
    sample, prediction = torch.randn(shape), torch.randn(shape).to(dtype)
    latents = sample.to(ops.device, copy=True)
    ops.ddim_step(latents, prediction.to(ops.device), (1.03, -0.21), latents)
    assert relative_error(latents, 1.03 * sample.double() - 0.21 * prediction.double()) < 2e-7


def test_ddim_step_with_a_posterior_clips_the_estimate_and_adds_noise(ops):
    sample, prediction, noise = torch.randn(3, 7, 300)
    sample[0, 0] = torch.nan
    out, posterior = poisoned(ops, 7, 300), Posterior((0.3, 0.6, 0.5), noise.to(ops.device))
    ops.ddim_step(sample.to(ops.device), prediction.to(ops.device), (1.7, -1.4), out, posterior)
    expected = 0.3 * (1.7 * sample.double() - 1.4 * prediction).clamp(-1, 1) + 0.6 * sample.double() + 0.5 * noise
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=1e-6, equal_nan=True)
