"""Runs a list of stages on all cores, in one call that holds no GIL.

A stage is a kernel and a number of independent tasks. Each thread starts on its own share of
them, in order, and then takes from the others' shares. Whoever finishes the last task opens the
next stage. So nobody waits for a thread that has lost its core, unless it is within a task and has
not offered that (see `offers`). A wait spins briefly and then sleeps, which hands the core to that
very thread.

Tasks are numbered on and on, across stages and programs. So no counter is ever reset, and a thread
that wakes up with old news finds nothing to claim.
"""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numba import types

from gaudi_serve.kernels.cpu.native import memory, offers, system
from gaudi_serve.kernels.cpu.native.compiler import compiled, inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, address, call, pointer_to, prefetch
from gaudi_serve.kernels.cpu.native.structs import Struct, numba_type
from gaudi_serve.kernels.host import usable_cores

_PATIENCE_NS = 1_000
_LOOK_NS, _NUM_LOOKS = 6_000, 10  # a waiting thread looks for offers so often, and then sleeps
_CLOCK = time.CLOCK_MONOTONIC
_LINE = 16  # int64s between two counters, so that they share no cache line
_KERNEL, _JOB, _COUNT, _TASKS_EACH, _LINES, _COLUMNS = range(6)  # of a program's table
_FIRST, _END, _DONE, _STAGE, _SLEEPERS = range(5)  # of the board, which is one cache line
_DISMISSED = -1
_ONE = np.ones(1, np.int64)


@dataclass(frozen=True, eq=False)
class Thread(Struct):
    index: int
    num_threads: int
    desk: Pointer


@dataclass(frozen=True)
class Stage:
    """Calls `kernel(job, task, thread)` for each of `count[0] * tasks_each` tasks."""

    kernel: Callable[[Any, int, Thread], int]
    job: Struct
    count: np.ndarray = field(default_factory=lambda: _ONE)  # read as the stage opens
    tasks_each: int = 1


class Program:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = list(stages)  # keeps alive what the table points to
        self._table = np.zeros((len(stages) + 1, _COLUMNS), np.int64)  # zeros end it
        # For each stage, what to prefetch for the one after it. A zero ends that list too.
        following = [sorted(b.job.cache_lines - a.job.cache_lines) for a, b in pairwise(stages)]
        self._lines = np.array([line for lines in (*following, []) for line in (*lines, 0)])
        starts = accumulate((len(lines) + 1 for lines in following), initial=0)
        for row, stage, start in zip(self._table, stages, starts, strict=False):
            kernel = compiled(stage.kernel, numba_type(stage.job.kind), types.int64, _THREAD)
            row[:_TASKS_EACH] = kernel.address, stage.job.address, stage.count.ctypes.data
            row[_TASKS_EACH], row[_LINES] = stage.tasks_each, self._lines[start:].ctypes.data
        self._address = self._table.ctypes.data

    def run(self) -> None:
        _pool.run(self._address)


@dataclass(frozen=True, eq=False)
class _Team(Struct):
    threads: list[Thread]
    board: Pointer
    cursors: Pointer  # for each thread: the next task of its share, unless that starts later
    mutex: Pointer
    condition: Pointer


class _Pool:
    """The process's helper threads. Callers take turns, and work along."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._team: _Team | None = None
        self._lead: Callable[[int, int], int]

    def run(self, table: int) -> None:
        with self._lock:
            num_threads = usable_cores()
            if self._team is None or len(self._team.threads) != num_threads:
                self._team = self._replace_team(num_threads)
            offers.sit_at(self._team.threads[0].desk)
            self._lead(self._team.address, table)

    def _replace_team(self, num_threads: int) -> _Team:
        if self._team:
            self._lead(self._team.address, 0)
        sizes = (1, num_threads, 1, 1)
        team = _Team(
            [_thread(index, num_threads) for index in range(num_threads)],
            *(memory.zeros((size * _LINE,), np.int64) for size in sizes),
        )
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(team.mutex.ctypes, None)
        libc.pthread_cond_init(team.condition.ctypes, None)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
        self._lead, assist = (
            prototype(compiled(role, numba_type(team.kind), types.int64).address)
            for role in (_lead, _assist)
        )

        def help_as(thread: Thread) -> None:
            offers.sit_at(thread.desk)
            assist(team.address, thread.index)

        for thread in team.threads[1:]:
            threading.Thread(target=help_as, args=[thread], name="kernels", daemon=True).start()
        return team


def _thread(index: int, num_threads: int) -> Thread:
    return Thread(index, num_threads, memory.zeros((_LINE,), np.int64))


_pool = _Pool()
_THREAD = numba_type(Thread(0, 1, _ONE).kind)


def _lead(team: _Team, table: int) -> int:
    """Runs a program to its end. The table 0 dismisses the helpers."""
    if table == 0:
        _announce(team, _DISMISSED)
        return 0
    _open(team, team.threads[0], pointer_to(np.int64, table))
    while True:
        end = system.read(team.board + _END)
        if system.read(team.board + _STAGE) == 0:
            break
        _take_part(team, team.threads[0], end)
    for index in range(team.threads[0].num_threads):
        offers.wait_until_clear(team.threads[index].desk)
    return 0


def _assist(team: _Team, index: int) -> int:
    while True:
        end = system.read(team.board + _END)
        if end == _DISMISSED:
            return 0
        _take_part(team, team.threads[index], end)


@inline
def _take_part(team: _Team, thread: Thread, end: int) -> None:
    """Returns once the stage whose tasks reach up to `end` is over."""
    first = system.read(team.board + _FIRST)  # if it is a later stage's, every share is empty
    for turn in range(thread.num_threads):
        _work(team, thread, (thread.index + turn) % thread.num_threads, first, end)
        # The owners are usually about to finish, and a look at their shares would slow them.
        if _spin(team, end, 0 if turn else _PATIENCE_NS):
            return
    for look in range(_NUM_LOOKS):
        if _spin(team, end, _LOOK_NS):
            return
        _take_over(team, thread, (thread.index + 1 + look) % thread.num_threads, first, end)
    _sleep(team, end)


@inline
def share_start(num_tasks: int, owner: int, thread: Thread) -> int:
    return owner * num_tasks // thread.num_threads


@inline
def _work(team: _Team, thread: Thread, owner: int, first: int, end: int) -> None:
    start = first + share_start(end - first, owner, thread)
    stop = first + share_start(end - first, owner + 1, thread)
    cursor, stage, num_done = team.cursors + owner * _LINE, pointer_to(np.int64, 0), 0
    while True:
        seen = system.read(cursor)
        task = max(seen, start)
        if task >= stop:
            break
        if system.replace(cursor, seen, task + 1):
            if num_done == 0:  # from here on the stage cannot end without this thread
                stage = pointer_to(np.int64, system.read(team.board + _STAGE))
                _prefetch_next(stage)
            offers.begin(thread.desk, task, num_done)
            if call(stage[_KERNEL], (stage[_JOB], task - first, thread)) == offers.TAKEN:
                return
            num_done += 1
    _report(team, thread, stage, num_done, end)


@inline
def _take_over(team: _Team, thread: Thread, owner: int, first: int, end: int) -> None:
    task, num_done = offers.take(team.threads[owner].desk, first, end)
    if task != offers.NO_TASK:
        stage = pointer_to(np.int64, system.read(team.board + _STAGE))
        _run_for_good(stage, task - first, thread)
        _report(team, thread, stage, num_done + 1, end)


@inline
def _run_for_good(stage: Pointer, task: int, thread: Thread) -> None:
    """Nobody can take it over."""
    offers.begin(thread.desk, offers.NO_TASK, 0)
    call(stage[_KERNEL], (stage[_JOB], task, thread))


@inline
def _report(team: _Team, thread: Thread, stage: Pointer, num_done: int, end: int) -> None:
    if num_done and system.add(team.board + _DONE, num_done) + num_done == end:
        _open(team, thread, stage + _COLUMNS)


@inline
def _prefetch_next(stage: Pointer) -> None:
    """The weights have flushed the caches since its last turn, so each pointer would miss."""
    lines = pointer_to(np.int64, stage[_LINES])
    while lines[0]:
        prefetch(lines[0])
        lines = lines + 1
    prefetch(lines + 8)
    prefetch(stage + 2 * _COLUMNS)


@inline
def _open(team: _Team, thread: Thread, stage: Pointer) -> None:
    first, num_tasks = system.read(team.board + _END), 0
    while stage[_KERNEL]:
        num_tasks = pointer_to(np.int64, stage[_COUNT])[0] * stage[_TASKS_EACH]
        if num_tasks > 1:
            break
        if num_tasks:  # not worth a word to the others
            _prefetch_next(stage)
            _run_for_good(stage, num_tasks - 1, thread)
        stage = stage + _COLUMNS
    if not stage[_KERNEL]:  # an empty stage, under a number of its own, marks the end
        first, num_tasks, stage = first + 1, 0, pointer_to(np.int64, 0)
    system.write(team.board + _FIRST, first)
    system.write(team.board + _DONE, first)
    system.write(team.board + _STAGE, address(stage))
    _announce(team, first + num_tasks)


@inline
def _announce(team: _Team, end: int) -> None:
    system.write(team.board + _END, end)
    if system.add(team.board + _SLEEPERS, 0):  # unlike a read, it cannot overtake the write
        system.mutex_lock(team.mutex)  # once it is ours, the sleeper is truly asleep
        system.mutex_unlock(team.mutex)
        system.condition_broadcast(team.condition)


@inline
def _spin(team: _Team, end: int, duration_ns: int) -> bool:
    """Whether the stage ended in that time."""
    deadline = system.nanoseconds(_CLOCK) + duration_ns
    while system.read(team.board + _END) == end:
        if system.nanoseconds(_CLOCK) >= deadline:
            return False
    return True


@inline
def _sleep(team: _Team, end: int) -> None:
    system.mutex_lock(team.mutex)
    system.add(team.board + _SLEEPERS, 1)
    while system.read(team.board + _END) == end:
        system.condition_wait(team.condition, team.mutex)
    system.add(team.board + _SLEEPERS, -1)
    system.mutex_unlock(team.mutex)
