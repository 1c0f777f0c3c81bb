"""Loading files on background threads, a bounded number ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from .checks import first_line

Item = TypeVar("Item")
T = TypeVar("T")

THREADS = 4


def read_ahead(
    items: Iterable[Item], load: Callable[[Item], T], skipped: dict[str, str], ahead: int
) -> Iterator[tuple[Item, T]]:
    """In order. An item that cannot be read goes into `skipped` with the cause, and the rest go on."""
    remaining = iter(items)
    with ThreadPoolExecutor(THREADS) as pool:
        pending = deque((item, pool.submit(load, item)) for item in islice(remaining, ahead))
        while pending:
            item, future = pending.popleft()
            pending.extend((later, pool.submit(load, later)) for later in islice(remaining, 1))
            try:
                loaded = future.result()
            except (OSError, ValueError) as error:
                skipped[str(item)] = first_line(error)
                continue
            yield item, loaded
