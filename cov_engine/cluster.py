"""Running the same work here, or spread over a Ray cluster with one model for each worker."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .checks import check_int, first_line, require

Item = TypeVar("Item")
Out = TypeVar("Out")

# From items to what is made of them. One that it cannot read goes into the dict, with the cause.
Work = Callable[[Sequence[Item], dict[str, str]], Iterator[Out]]

PIECE = 64  # Queries for a worker at a time: a GPU's batch.


@dataclass(frozen=True)
class Cluster:
    address: str
    workers: int | None = None  # By default one for each GPU, or for each machine.
    device: str | None = None


class _Worker:
    """It writes nothing, so a piece that is done again after a crash is neither lost nor doubled."""

    def __init__(self, open_work: Callable[[], Work], folder: Path) -> None:
        self._open, self._folder = open_work, folder
        self._work: Work | None = None

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        skipped: dict[str, str] = {}
        try:
            os.chdir(self._folder)  # So that relative paths mean what they mean to the user.
            self._work = self._work or self._open()
            made: Any = list(self._work(pickle.loads(row["piece"]), skipped))
        except (ValueError, OSError, FloatingPointError) as error:  # The user's to read, without Ray's wrapping.
            made = error
        return {"made": pickle.dumps((made, skipped))}


def spread(
    open_work: Callable[[], Work[Item, Out]],
    items: Sequence[Item],
    skipped: dict[str, str],
    piece: int,
    cluster: Cluster | None,
) -> Iterator[Out]:
    """What the work makes of `items`, in order. On a cluster, a worker gets `piece` of them at a time."""
    if cluster is None:
        yield from open_work()(items, skipped)
        return
    if not items:
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray, data = require("ray", "ray"), require("ray.data", "ray")
    try:
        connection = ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise ValueError(f"there is no Ray cluster at {cluster.address}: {first_line(error)}") from None
    with contextlib.redirect_stdout(sys.stderr), connection:  # Ray prints its news, and standard output may be JSON.
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        context = data.DataContext.get_current()
        context.enable_progress_bars, context.execution_options.preserve_order = False, True
        pieces = [{"piece": pickle.dumps(items[at : at + piece])} for at in range(0, len(items), piece)]
        count, resources = _share_out(cluster, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        rows = data.from_items(pieces, override_num_blocks=len(pieces)).map(
            _Worker,
            fn_constructor_args=(open_work, Path.cwd()),
            compute=data.ActorPoolStrategy(size=min(count, len(pieces))),
            **resources,
        )
        try:
            for row in rows.iter_rows():
                made, more_skipped = pickle.loads(row["made"])
                if isinstance(made, Exception):
                    raise made
                skipped |= more_skipped
                yield from made
        except ray.exceptions.RayError as error:
            raise OSError(f"the Ray run failed: {first_line(getattr(error, 'cause', None) or error)}") from error


def _share_out(cluster: Cluster, nodes: list[dict[str, float]]) -> tuple[int, dict[str, int]]:
    """How many workers, and what each holds. Ray would wait for ever for more than there is."""
    on_gpus = cluster.device != "cpu" and (cluster.device is not None or any(node.get("GPU") for node in nodes))
    kind = "GPU" if on_gpus else "CPU"
    nodes = [node for node in nodes if node.get(kind) and node.get("CPU")]
    most = sum(int(min(node[kind], node["CPU"])) for node in nodes)
    if not most:
        raise ValueError(f"the Ray cluster has no {kind}")
    count = check_int(
        "--workers", (most if on_gpus else len(nodes)) if cluster.workers is None else cluster.workers, 1, most
    )
    share = min(int(node["CPU"] // (node["GPU"] if on_gpus else -(-count // len(nodes)))) for node in nodes)
    return count, {"num_cpus": max(1, share), "num_gpus": int(on_gpus)}
