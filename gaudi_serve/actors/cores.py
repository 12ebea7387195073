"""Keeps the CPU workers of a node on disjoint cores, as they come and go.

Each holds a lock on a file in one folder, which the kernel releases however the process ends. So
all see the same list of members, and each takes its own slice of the cores.
"""

import fcntl
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from gaudi_serve.kernels.host import quota_cores

_PERIOD_S = 1.0


def share_cores(folder: Path) -> None:
    threading.Thread(target=_keep_share, args=[folder], name="cores", daemon=True).start()


def slice_of(cores: list[int], index: int, num_members: int, quota: int) -> set[int]:
    """With more members than cores, each gets one, and some have to share it."""
    first, end = (len(cores) * i // num_members for i in (index, index + 1))
    if num_members > 1:  # a lone worker keeps to a container's quota by itself, on any cores
        end = min(end, first + quota // num_members)
    return set(cores[first : max(end, first + 1)])


def _keep_share(folder: Path) -> None:
    cores = sorted(os.sched_getaffinity(0), key=_siblings)
    folder.mkdir(mode=0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as own:
        fcntl.flock(own, fcntl.LOCK_EX)
        while True:
            members = sorted(str(path) for path in folder.iterdir() if _is_locked(path))
            _pin(slice_of(cores, members.index(own.name), len(members), quota_cores()))
            time.sleep(_PERIOD_S)


def _siblings(core: int) -> tuple[int, int]:
    """Sorts the hardware threads of one physical core next to each other."""
    path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    first = path.read_text().replace("-", ",").split(",")[0] if path.exists() else core
    return int(first), core


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _pin(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
