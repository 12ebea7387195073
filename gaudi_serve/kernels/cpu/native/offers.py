"""Lets a thread take over the task of another, which has lost its core to some other process.

Most of a task only reads, into the thread's own stack. A kernel puts its task on `offer` for that
time, and has to `retract` it before it writes. If that fails, the kernel returns `TAKEN`: another
thread is running the task from its start, and what this one has read may be of a later stage.

Each thread has a *desk*, one cache line, where the others can see this.
"""

import threading
import time

from gaudi_serve.kernels.cpu.native import system
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer

TAKEN = 1
NO_TASK = -1
_OFFER, _TASK, _NUM_DONE, _CLOCK = range(4)  # `_OFFER` is a task's number plus 1, or one of these:
_CLOSED, _GONE = 0, -1


def sit_at(desk: Pointer) -> None:
    desk[_CLOCK] = time.pthread_getcpuclockid(threading.get_ident())


@inline
def begin(desk: Pointer, task: int, num_done: int) -> None:
    """Whoever takes this task also reports the `num_done` before it."""
    desk[_TASK], desk[_NUM_DONE] = task, num_done


@inline
def offer(desk: Pointer) -> None:
    system.write(desk + _OFFER, desk[_TASK] + 1)


@inline
def retract(desk: Pointer) -> bool:
    if system.replace(desk + _OFFER, desk[_TASK] + 1, _CLOSED):
        return True
    system.write(desk + _OFFER, _CLOSED)
    return False


@inline
def take(desk: Pointer, first: int, end: int) -> tuple[int, int]:
    """A task of that range and its `num_done`, if it is on offer and its thread is not running."""
    task = system.read(desk + _OFFER) - 1
    num_done, clock = system.read(desk + _NUM_DONE), system.read(desk + _CLOCK)
    is_stuck = first <= task < end and system.nanoseconds(clock) == system.nanoseconds(clock)
    if is_stuck and system.replace(desk + _OFFER, task + 1, _GONE):
        return task, num_done
    return NO_TASK, 0


@inline
def wait_until_clear(desk: Pointer) -> None:
    """Until then its thread may still read the memory of a task that was taken from it."""
    while system.read(desk + _OFFER) == _GONE:
        system.sleep_microseconds(10)
