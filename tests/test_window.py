from collections import Counter
from itertools import count

import pytest

from cov_engine.lvm.window import WindowTuner


def simulate(cost, gain, batch=1):
    """The share of the time spent at each width, on a made-up machine and model."""
    tuner, spent = WindowTuner(batch), Counter()
    for _ in range(300):
        width, passes = tuner.plan(None)
        tuner.observe(width, passes, passes * cost(width), passes * gain(width))
        spent[width] += passes * cost(width)
    return {width: seconds / spent.total() for width, seconds in spent.items()}


@pytest.mark.parametrize(
    ("cost", "gain", "best"),
    [
        (lambda width: 0.01 * max(1, width / 16), lambda width: width**0.5, 16),  # Bound by memory up to 16 rows.
        (lambda width: 0.01 * width, lambda width: width**0.5, 1),  # Bound by arithmetic.
        (lambda width: 0.01 + 1e-4 * width, lambda width: 1, 1),  # No guess ever holds.
    ],
)
def test_the_tuner_settles_on_the_fastest_width(cost, gain, best):
    assert simulate(cost, gain)[best] > 0.9


@pytest.mark.parametrize(("seconds", "passes"), [(1.1e-4, 109), (1e-2, 8), (1, 1)])
def test_quick_passes_go_in_long_bursts(seconds, passes):
    tuner = WindowTuner(1, rows=1)
    tuner.observe(1, 1, seconds, 1)
    assert tuner.plan(None) == (1, passes)


def test_a_machine_that_slows_down_does_not_make_other_widths_look_cheap():
    calls = count()
    assert simulate(lambda width: 1.002 ** next(calls) * 1e-3 * (4 + width), lambda width: width**0.5)[4] > 0.9


def test_a_batch_never_gets_more_than_64_rows():
    assert max(simulate(lambda width: 0.01, lambda width: width, batch=8)) == 8
