"""One pipeline under many threads and coroutines, with calls that fail, are cancelled or run out of memory."""

import asyncio
import gc
import logging
import random
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from cov_engine import Pipeline

from .helpers import darken, photo

QUERIES = [darken(photo(name)) for name in ("chelsea", "coffee", "astronaut")]
CALLS = [
    (query, task, {"temperature": seed / 2, "seed": seed})
    for seed, query in enumerate(QUERIES)
    for task in ("edge", "segmentation")
]


@pytest.fixture(scope="module")
def alone(pipe):
    return [pipe(query, task, **options).tokens for query, task, options in CALLS]


class Held:
    """Keeps the pipeline busy with one call until the block ends, so that the calls made in it arrive together."""

    def __init__(self, pipe, arrivals):
        self.pipe, self.arrivals, self.pool = pipe, arrivals, ThreadPoolExecutor(arrivals + 1)
        self.busy, self.free = threading.Event(), threading.Event()

    def __enter__(self):
        self.pool.submit(self.pipe, QUERIES[0], "pose", progress=lambda _: (self.busy.set(), self.free.wait(60)))
        assert self.busy.wait(60)
        return self.pool

    def __exit__(self, *_):
        for _ in range(3000):
            if len(self.pipe._scheduler._queue) > self.arrivals or self.free.wait(0.01):
                break
        self.free.set()
        self.pool.shutdown()


@pytest.fixture
def batches(pipe, monkeypatch):
    sizes, run = [], pipe.decoder.run
    monkeypatch.setattr(pipe.decoder, "run", lambda prompt, *rest: (sizes.append(len(prompt)), run(prompt, *rest))[1])
    return sizes


def test_calls_that_arrive_together_are_batched_by_task_and_get_their_own_answers(pipe, alone, batches):
    with Held(pipe, len(CALLS)) as pool:
        futures = [pool.submit(pipe, query, task, **options) for query, task, options in CALLS]
    assert batches == [1, 3, 3]
    assert all(np.array_equal(future.result().tokens, tokens) for future, tokens in zip(futures, alone, strict=True))


def test_a_batch_that_runs_out_of_memory_harms_only_the_query_that_cannot_run(pipe, alone, monkeypatch, caplog):
    def short_of_memory(prompt, count, samplings, *rest):
        if any(each.seed == 1 for each in samplings):
            raise torch.OutOfMemoryError("no room")
        return run(prompt, count, samplings, *rest)

    run = pipe.decoder.run
    monkeypatch.setattr(pipe.decoder, "run", short_of_memory)
    with caplog.at_level(logging.WARNING, "cov_engine"), Held(pipe, 3) as pool:
        first, second, third = (pool.submit(pipe, query, task, **options) for query, task, options in CALLS[::2])
    assert isinstance(second.exception(), torch.OutOfMemoryError)
    assert np.array_equal(first.result().tokens, alone[0])
    assert np.array_equal(third.result().tokens, alone[4])
    assert "a batch of 3 failed (no room)" in caplog.text


@pytest.mark.parametrize("error", [TimeoutError, SystemExit])
def test_a_callback_that_raises_ends_only_its_own_call(pipe, alone, batches, error):
    def impatient(share):
        if share:
            raise error

    with Held(pipe, 2) as pool:
        stopped, other = (
            pool.submit(pipe, QUERIES[1], "edge", progress=impatient),
            pool.submit(pipe, QUERIES[0], "edge"),
        )
    assert isinstance(stopped.exception(), error)
    assert np.array_equal(other.result().tokens, alone[0])
    assert batches == [1, 2]


def test_progress_rises_to_one_over_all_the_batches(pipe):
    shares = []
    pipe.batch(QUERIES, "edge", batch_size=2, window=1, progress=shares.append)
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 1)
    assert len(set(shares)) > 2


def test_ctrl_c_in_a_shared_batch_leaves_the_others_to_finish(pipe, alone):
    def interrupt(share):
        if not others:
            others.append(pool.submit(pipe, *CALLS[1][:2]))
        if share:
            raise KeyboardInterrupt

    others = []
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pipe(QUERIES[2], "edge", window=1, progress=interrupt)
    assert np.array_equal(others[0].result().tokens, alone[1])
    assert np.array_equal(pipe(*CALLS[0][:2]).tokens, alone[0])


def test_coroutines_are_served_and_one_that_is_cancelled_stops(pipe, alone):
    async def serve():
        loop, shares, cancelled = asyncio.get_running_loop(), [], threading.Event()

        def cancel(share):
            shares.append(share)
            if share:
                loop.call_soon_threadsafe(lambda: (doomed.cancel(), loop.call_soon(cancelled.set)))
                cancelled.wait(60)

        doomed = asyncio.create_task(pipe.call_async(QUERIES[0], "low_light", window=1, progress=cancel))
        calls = (pipe.call_async(query, task, **options) for query, task, options in CALLS)
        return shares, await asyncio.gather(doomed, pipe.call_async(b"?", "edge"), *calls, return_exceptions=True)

    pipe.decoder.clear_cache()
    shares, (doomed, bad, *results) = asyncio.run(serve())
    assert (type(doomed), type(bad), len(shares)) == (asyncio.CancelledError, ValueError, 2)
    assert all(np.array_equal(result.tokens, tokens) for result, tokens in zip(results, alone, strict=True))


def test_close_waits_for_calls_frees_the_models_and_refuses_more(alone):
    with Pipeline.from_pretrained(device="cpu") as pipe:
        pipe.warmup(["edge"], batch_sizes=[1, 2])
        model, started = weakref.ref(pipe.decoder.model), threading.Event()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(pipe, *CALLS[0][:2], progress=lambda _: started.set())
            assert started.wait(60)
            pipe.close()
    assert np.array_equal(running.result().tokens, alone[0])
    gc.collect()
    assert model() is None
    with pytest.raises(ValueError, match="the pipeline is closed"):
        pipe(QUERIES[0], "edge")


def test_no_global_state_is_changed():
    def state():
        modes = (
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.backends.cudnn.benchmark,
        )
        drawn = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return modes, drawn, list(logging.root.handlers), gc.get_threshold()

    before = state()
    Pipeline.from_pretrained(device="cpu")(QUERIES[0], examples=[QUERIES[1:]], num_intermediates=1, temperature=1)
    assert state() == before


def test_importing_the_package_loads_no_library():
    code = "import sys, cov_engine; assert not {'torch', 'numpy', 'PIL', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
