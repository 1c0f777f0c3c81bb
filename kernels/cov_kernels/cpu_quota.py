"""A container's CPU limit. Threads beyond it are stopped for most of each period, while the others wait for them."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path


def _quotas(folder: Path) -> Iterator[float]:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, then v1.
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max" in one and -1 in the other.
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            if quota > 0:
                yield quota / period


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time, rounded up, that this process's control group and those above it allow."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return None
    quotas: list[float] = []
    for _, controllers, name in memberships:
        if not controllers or "cpu" in controllers.split(","):
            # A container mounts its own group as the top, where the walk ends whatever the group is called outside.
            mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(name.lstrip("/"))
            quotas += [quota for folder in (group, *group.parents) for quota in _quotas(mount / folder)]
    return math.ceil(min(quotas)) if quotas else None
