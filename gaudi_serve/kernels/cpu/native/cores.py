"""How many cores this process may keep busy."""

import math
import os
from functools import cache
from pathlib import Path


def usable_cores() -> int:
    """It can change while a worker runs, when the node's cores are divided anew."""
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), quota_cores())
    return os.cpu_count() or 1


@cache
def quota_cores(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The tightest CPU quota of this process's control group and those above it.

    It is rounded down: a thread that the kernel throttles holds up all the others.
    """
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _read(own).splitlines()]
    folders = {folder for group in groups for folder in (group, *group.parents)}
    limits = [_read(root / folder / "cpu.max").split() for folder in folders]
    limits += [
        [
            _read(root / "cpu" / folder / f"cpu.cfs_{name}_us").strip()
            for name in ("quota", "period")
        ]
        for folder in folders
    ]
    cores = [int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()]
    return max(1, math.floor(min(cores))) if cores else 1 << 16


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""
