"""The cores and the memory that this process may use, within its container's limits."""

import math
import os
import re
from functools import cache
from pathlib import Path

import psutil

_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """It can change while a worker runs, when the node's cores are divided anew."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), quota_cores())
    return os.cpu_count() or 1


def spare_host_bytes(num_ranks: int) -> int:
    # The other half is left to scratch and to the rest of the machine.
    return min([psutil.virtual_memory().available, *bytes_below_limits()]) // 2 // num_ranks


@cache
def quota_cores(root: Path = _GROUPS, own: Path = _OWN_GROUPS) -> int:
    """The tightest CPU quota, rounded down: a throttled thread holds up all the others."""
    quotas = [
        (_read(folder, "cpu.max") or _read(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
        for folder in _control_groups("cpu", root, own)
    ]
    cores = [int(quota[0]) / int(quota[1]) for quota in quotas if quota and quota[0].isdigit()]
    return max(1, math.floor(min(cores))) if cores else 1 << 16


def bytes_below_limits(root: Path = _GROUPS, own: Path = _OWN_GROUPS) -> list[int]:
    """What is left under each memory limit. Cached files count as free, since they give way."""
    left = []
    for folder in _control_groups("memory", root, own):
        limit = _read(folder, "memory.max", "memory.limit_in_bytes").strip()
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder, "memory.stat"), re.MULTILINE)
        if limit.isdigit() and used:
            left.append(int(limit) - int(used[1]))
    return left


def _control_groups(controller: str, root: Path, own: Path) -> set[Path]:
    """This process's and those above it, where version 2 and version 1 would keep them."""
    lines = _read(own.parent, own.name).splitlines()
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    folders = {folder for group in groups for folder in (group, *group.parents)}
    return {top / folder for top in (root, root / controller) for folder in folders}


def _read(folder: Path, *names: str) -> str:
    return "".join((folder / name).read_text() for name in names if (folder / name).exists())
