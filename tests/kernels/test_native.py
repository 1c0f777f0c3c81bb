"""The C++ entry points and the recorded program."""

import signal
import threading
import time

import pytest
import torch
from cov_kernels import Cache, choose_backend

from ..conftest import instruction_sets
from .buffers import ints, poisoned

CpuOperators = pytest.importorskip("cov_kernels.cpu", exc_type=ImportError).CpuOperators
CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (torch.ones(2, 9), torch.ones(2, 4), "the weight for rows of 9 has shape"),
        (torch.ones(2, 8), torch.ones(3, 4), "out has shape"),
        (torch.ones(2, 8).double(), torch.ones(2, 4), "x must be float32, not float64"),
        (torch.ones(8, 2).T, torch.ones(2, 4), "x must be contiguous"),
    ],
)
def test_wrong_buffers_are_refused(x, out, message):
    ops = CpuOperators()
    with pytest.raises(ValueError, match=message):
        ops.linear(x, ops.pack([torch.ones(4, 8)]), out)


@pytest.mark.parametrize(("position", "page"), [(64, 0), (-1, 0), (0, 1), (0, -1)])
def test_positions_and_pages_outside_the_cache_are_refused(position, page):
    ops = CpuOperators()
    cache, qkv = Cache(*ops.new_pages(1, 2, 8, torch.float32), ints(ops, [[page]])), torch.ones(1, 48)
    with pytest.raises(ValueError, match=r"position|page"):
        ops.rope_cache(qkv, ints(ops, [position]), torch.ones(99, 8), cache)
    with pytest.raises(ValueError, match=r"position|page"):
        ops.attention(qkv, ints(ops, [position]), cache, torch.ones(1, 16))


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize(("width", "heads"), [(1, 2), (2, 6), (13, 2)])
def test_sequences_that_share_pages_attend_as_each_does_alone(instruction_set, width, heads):
    ops, size = CpuOperators(instruction_set), 20
    keys, values = (part.normal_() for part in ops.new_pages(12, 2, size, torch.float16))
    table = ints(ops, [[5, 1, 2], [5, 1, 3], [5, 1, 4], [5, 6, 7], [5, 1, 8], [9, 1, 0], [5, 1, 2]])
    positions, qkv = ints(ops, [150, 127, 178, 130, 70, 140, 3]), torch.randn(7, width, (heads + 4) * size)
    alone = poisoned(ops, 7, width, heads * size)
    for row in range(7):
        ops.attention(qkv[row], positions[row, None], Cache(keys, values, table[row, None]), alone[row])
    for batch in range(2, 8):
        out = poisoned(ops, batch * width, heads * size)
        ops.attention(qkv[:batch].flatten(0, 1), positions[:batch], Cache(keys, values, table[:batch]), out)
        assert torch.equal(out, alone[:batch].flatten(0, 1))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_program_runs_its_steps_in_order_and_only_when_replayed(threads, monkeypatch):
    monkeypatch.setattr(CpuOperators, "threads", lambda _: threads)
    shift = CpuOperators().pack([torch.eye(512).roll(1, 0)])
    x, y = torch.arange(512.0)[None], torch.empty(1, 512)
    replay = CpuOperators().capture(lambda ops: (ops.linear(x, shift, y), ops.linear(y, shift, x)))
    assert x[0, 0] == 0
    replay(101)
    assert torch.equal(x[0], torch.arange(512.0).roll(202))


def test_python_runs_while_a_program_does():
    count, one, passes = torch.zeros(1), torch.ones(1), 10_000_000
    replay = CpuOperators().capture(lambda ops: ops.ddim_step(count, one, (1, 1), count))
    worker, seen = threading.Thread(target=replay, args=[passes]), set()
    worker.start()
    while worker.is_alive():
        seen.add(count.item())
        time.sleep(0.001)
    assert seen - {0, passes}


@pytest.mark.parametrize("size", [1, 2**17], ids=["one thread", "all threads"])
def test_a_signal_stops_a_program_and_leaves_it_usable(size):
    count, one, passes = torch.zeros(size), torch.ones(size), 2**24
    replay = CpuOperators().capture(lambda ops: ops.ddim_step(count, one, (1, 1), count))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            replay(passes)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert 0 < count.max() < passes
    count.zero_()
    replay(3)
    assert torch.equal(count, 3 * one)


def test_auto_takes_the_native_kernels_and_a_named_backend_runs_or_raises():
    assert choose_backend("auto", CPU) == "cpu"
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        choose_backend("triton", CPU)
    with pytest.raises(ValueError, match="'fast' is not one of"):
        choose_backend("fast", CPU)
    with pytest.raises(ValueError, match="cannot run the instruction set"):
        CpuOperators("avx9").ddim_step(torch.ones(1), torch.ones(1), (1, 1), torch.ones(1))
