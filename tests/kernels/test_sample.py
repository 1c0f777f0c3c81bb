import numpy as np
import pytest
import torch
from cov_kernels.reference.sample import gumbel_noise
from scipy import stats
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ..conftest import operators
from .buffers import ints, poisoned


def draw(ops, logits, num_codes, positions, seeds, settings):
    out = poisoned(ops, len(logits), dtype=torch.int32)
    seeds, settings = torch.tensor(seeds).to(ops.device), torch.tensor(settings).float().to(ops.device)
    ops.sample(logits.to(ops.device), num_codes, ints(ops, positions), seeds, settings, out)
    return out.cpu().long()


def filtered_by_transformers(logits, temperature, top_k, top_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.double())
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, scores))


@pytest.mark.parametrize("settings", [(1, 0, 1), (0.7, 5, 1), (1.5, 0, 0.6), (2, 40, 0.8), (1, 1, 1), (1, 999, 1e-6)])
def test_sample_is_transformers_filter_plus_keyed_noise(ops, settings):
    logits, seeds, positions = 2 * torch.randn(12, 310), [3, -(2**40) - 1], [0, 1000]
    logits[:, 301:] = 50  # Spare ids.
    noise = gumbel_noise(torch.tensor(seeds), torch.tensor(positions)[:, None] + torch.arange(1, 7), 301).flatten(0, 1)
    expected = (filtered_by_transformers(logits[:, :301], *settings) + noise).argmax(1)
    assert torch.equal(draw(ops, logits, 301, positions, seeds, [settings] * 2), expected)


@pytest.mark.parametrize("settings", [(1, 0, 1), (0.6, 12, 0.9)])
@pytest.mark.parametrize("vary", ["position", "seed"])
def test_draws_follow_the_softmax(settings, vary):
    logits, count = torch.randn(1, 20), 40_000
    seeds = list(range(count)) if vary == "seed" else [0]
    drawn = draw(operators(None), logits.repeat(count, 1), 20, [0] * len(seeds), seeds, [settings] * len(seeds))
    wanted, seen = filtered_by_transformers(logits, *settings).softmax(1)[0], drawn.bincount(minlength=20)
    assert seen[wanted == 0].sum() == 0
    assert stats.chisquare(seen[wanted > 0], count * wanted[wanted > 0]).pvalue > 1e-3
    assert abs(np.corrcoef(drawn[1:], drawn[:-1])[0, 1]) < 0.02


def test_each_sequence_has_its_own_settings(ops):
    logits = torch.randn(16, 50)
    drawn = draw(ops, logits, 50, [0, 0], [1, 1], [(0, 3, 0.5), (100, 0, 1)])
    assert torch.equal(drawn[:8], logits[:8].argmax(1))
    assert not torch.equal(drawn[8:], logits[8:].argmax(1))


@pytest.mark.parametrize("temperature", [0, 1e-20, 1])
def test_non_finite_logits_draw_minus_one(ops, temperature):
    logits = torch.zeros(4, 35)
    logits[:, 9], logits[0, 32], logits[1, 3], logits[2, 0], logits[3, 34] = 99, np.nan, np.inf, -np.inf, np.nan
    assert draw(ops, logits, 34, [0], [0], [(temperature, 0, 1)]).tolist() == [-1, -1, -1, 9]


@pytest.mark.parametrize(
    ("drawn", "position", "end", "tokens", "moved_to"),
    [
        ([90, 91, 92], 3, 12, [0, 1, 2, 3, 90, 91, 92, 3, 8, 9, 10, 11], 4),  # The first guess was wrong.
        ([4, 91, 6], 3, 12, [0, 1, 2, 3, 4, 91, 6, 3, 3, 9, 10, 11], 5),  # A later match does not count.
        ([2, 3, 92], 1, 12, [0, 1, 2, 3, 92, 1, 1, 1, 8, 9, 10, 11], 4),  # The last draw needs no guess.
        ([4, 5, 92], 3, 6, list(range(12)), 5),  # Nothing is written past the end.
        ([90, 91, 92], 5, 6, list(range(12)), 5),  # A finished sequence stays.
    ],
)
def test_accept(ops, drawn, position, end, tokens, moved_to):
    state, positions = ints(ops, [range(12)] * 2), ints(ops, [11, position])
    ops.accept(ints(ops, [0, 0, 0, *drawn]), state, positions, ints(ops, [12, end]), 4)
    assert state.tolist() == [list(range(12)), tokens]
    assert positions.tolist() == [11, moved_to]
