"""Calls from many threads, taken in turns and batched where they can be."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """Its future stays pending while it runs, so that a caller can cancel it at any time."""

    work: Any
    kind: Hashable  # Jobs of one kind can share a batch.
    most: int  # The largest batch that it may be in.
    progress: Callable[[float], object] | None = None  # Told the share of its work that is done.
    future: Future = field(default_factory=Future)

    def finish(self, outcome: Any) -> None:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            (self.future.set_exception if isinstance(outcome, BaseException) else self.future.set_result)(outcome)


# From the jobs' work, and a function to report the share done, to their results.
Runner = Callable[[list[Any], Callable[[float], None]], Sequence[Any]]


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Scheduler:
    """A lone call from the main thread runs there. All others run on one worker: each thread that computes gets a pool
    of PyTorch's threads of its own, and the pools would fight."""

    def __init__(self, run: Runner, recover: Callable[[], None]) -> None:
        self._run, self._recover = run, recover
        self._queue: list[Job] = []
        self._guard, self._turn = threading.Lock(), threading.Lock()
        self._worker = ThreadPoolExecutor(1, "cov_engine")
        self._closed = False

    def submit(self, jobs: Sequence[Job]) -> None:
        self._enqueue(jobs)
        self._wake()

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        self._enqueue(jobs)
        try:
            if _on_main_thread() and self._turn.acquire(blocking=False):
                try:
                    while not all(job.future.done() for job in jobs):
                        self._take_turn()
                finally:
                    self._turn.release()
            self._wake()
            return [job.future.result() for job in jobs]
        except BaseException:
            for job in jobs:
                job.future.cancel()
            self._wake()  # Others' jobs may have been in the batch that Ctrl-C stopped.
            raise

    def close(self) -> None:
        """Refuse new jobs, and wait for the others."""
        with self._guard:
            self._closed, waiting = True, [job.future for job in self._queue if not job.future.done()]
        for future in waiting:
            with suppress(CancelledError):
                future.exception()
        self._worker.shutdown()

    def _enqueue(self, jobs: Sequence[Job]) -> None:
        with self._guard:
            if self._closed:
                raise ValueError("the pipeline is closed")
            self._queue += jobs

    def _wake(self) -> None:
        if self._next_batch():
            with suppress(RuntimeError):  # `close` saw that every job was done, and has ended the worker.
                self._worker.submit(self._drain, torch.get_num_threads())

    def _drain(self, threads: int) -> None:
        if threads != torch.get_num_threads():  # A thread that is already running does not see the caller's change.
            torch.set_num_threads(threads)
        with self._turn:
            while self._take_turn():
                pass

    def _next_batch(self) -> list[Job]:
        """The oldest job, and those that can go with it. They stay queued until they are done."""
        with self._guard:
            self._queue = [job for job in self._queue if not job.future.done()]
            batch: list[Job] = []
            for job in self._queue:
                if job.kind == self._queue[0].kind and len(batch) < min(each.most for each in (*batch, job)):
                    batch.append(job)
            return batch

    def _take_turn(self) -> bool:
        batch = self._next_batch()
        if batch and not self._attempt(batch):
            for job in batch:
                self._attempt([job])
        return bool(batch)

    def _attempt(self, batch: list[Job]) -> bool:
        """False if a batch failed, and it is not known whose fault that was."""

        def report(share: float) -> None:
            for job in batch:
                try:
                    if job.progress and not job.future.done():
                        job.progress(share)
                except BaseException as error:  # Whatever it is, it is that caller's; but Ctrl-C is this thread's.
                    if isinstance(error, KeyboardInterrupt) and _on_main_thread():
                        raise
                    job.finish(error)
            if all(job.future.done() for job in batch):
                raise CancelledError

        try:
            report(0)
            results = self._run([job.work for job in batch], report)
        except CancelledError:
            return True
        except Exception as error:
            self._recover()
            if len(batch) > 1:
                log.warning("a batch of %d failed (%s); running its queries one at a time", len(batch), error)
                return False
            results = [error]
        for job, result in zip(batch, results, strict=True):
            job.finish(result)
        return True
