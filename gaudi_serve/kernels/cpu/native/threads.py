"""Runs a list of stages on all cores, in one call that holds no GIL.

A stage is a kernel and a number of independent tasks. Each thread starts on its own share of
them, in order, and then takes from the others' shares. Whoever finishes the last task opens the
next stage. So nobody waits for a thread that has lost its core, unless that thread is within a
task. A wait spins briefly and then sleeps, which hands the core to that very thread.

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

from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import compiled, inline
from gaudi_serve.kernels.cpu.native.pointers import (
    I32,
    I64,
    Builder,
    Pointer,
    Value,
    address,
    call,
    call_named,
    instruction,
    pointer_to,
    prefetch,
    stack,
)
from gaudi_serve.kernels.cpu.native.structs import Struct, numba_type
from gaudi_serve.kernels.host import usable_cores

_PATIENCE_NS = 1_000
_SPIN_NS = 60_000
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
            self._lead(self._team.address, table)

    def _replace_team(self, num_threads: int) -> _Team:
        if self._team:
            self._lead(self._team.address, 0)
        sizes = (1, num_threads, 1, 1)
        team = _Team(
            [Thread(index, num_threads) for index in range(num_threads)],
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
        for index in range(1, num_threads):
            threading.Thread(
                target=lambda i: assist(team.address, i), args=[index], name="kernels", daemon=True
            ).start()
        return team


_pool = _Pool()
_THREAD = numba_type(Thread(0, 1).kind)


def _lead(team: _Team, table: int) -> int:
    """Runs a program to its end. The table 0 dismisses the helpers."""
    if table == 0:
        _announce(team, _DISMISSED)
        return 0
    _open(team, team.threads[0], pointer_to(np.int64, table))
    while True:
        end = _read(team.board + _END)
        if _read(team.board + _STAGE) == 0:
            return 0
        _take_part(team, team.threads[0], end)


def _assist(team: _Team, index: int) -> int:
    while True:
        end = _read(team.board + _END)
        if end == _DISMISSED:
            return 0
        _take_part(team, team.threads[index], end)


@inline
def _take_part(team: _Team, thread: Thread, end: int) -> None:
    """Returns once the stage whose tasks reach up to `end` is over."""
    first = _read(team.board + _FIRST)  # if it is a later stage's, every share is empty
    for turn in range(thread.num_threads):
        _work(team, thread, (thread.index + turn) % thread.num_threads, first, end)
        # The owners are usually about to finish, and a look at their shares would slow them.
        if _spin(team, end, 0 if turn else _PATIENCE_NS):
            return
    if not _spin(team, end, _SPIN_NS):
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
        seen = _read(cursor)
        task = max(seen, start)
        if task >= stop:
            break
        if _replace(cursor, seen, task + 1):
            if num_done == 0:  # from here on the stage cannot end without this thread
                stage = pointer_to(np.int64, _read(team.board + _STAGE))
                _prefetch_next(stage)
            call(stage[_KERNEL], (stage[_JOB], task - first, thread))
            num_done += 1
    if num_done and _add(team.board + _DONE, num_done) + num_done == end:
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
    first, num_tasks = _read(team.board + _END), 0
    while stage[_KERNEL]:
        num_tasks = pointer_to(np.int64, stage[_COUNT])[0] * stage[_TASKS_EACH]
        if num_tasks > 1:
            break
        if num_tasks:  # not worth a word to the others
            _prefetch_next(stage)
            call(stage[_KERNEL], (stage[_JOB], num_tasks - 1, thread))
        stage = stage + _COLUMNS
    if not stage[_KERNEL]:  # an empty stage, under a number of its own, marks the end
        first, num_tasks, stage = first + 1, 0, pointer_to(np.int64, 0)
    _write(team.board + _FIRST, first)
    _write(team.board + _DONE, first)
    _write(team.board + _STAGE, address(stage))
    _announce(team, first + num_tasks)


@inline
def _announce(team: _Team, end: int) -> None:
    _write(team.board + _END, end)
    if _add(team.board + _SLEEPERS, 0):  # unlike a read, it cannot overtake the write
        _mutex_lock(team.mutex)  # once it is ours, the sleeper is truly asleep
        _mutex_unlock(team.mutex)
        _condition_broadcast(team.condition)


@inline
def _spin(team: _Team, end: int, duration_ns: int) -> bool:
    """Whether the stage ended in that time."""
    deadline = _now_ns() + duration_ns
    while _read(team.board + _END) == end:
        if _now_ns() >= deadline:
            return False
    return True


@inline
def _sleep(team: _Team, end: int) -> None:
    _mutex_lock(team.mutex)
    _add(team.board + _SLEEPERS, 1)
    while _read(team.board + _END) == end:
        _condition_wait(team.condition, team.mutex)
    _add(team.board + _SLEEPERS, -1)
    _mutex_unlock(team.mutex)


@inline
def _now_ns() -> int:
    seconds_and_ns = stack(np.int64, 2)
    _clock_gettime(_CLOCK, seconds_and_ns)
    return seconds_and_ns[0] * 1_000_000_000 + seconds_and_ns[1]


@instruction(types.int64, None)
def _read(builder: Builder, counter: Value) -> Value:
    return builder.load_atomic(counter, "seq_cst", 8, typ=I64)


@instruction(types.void, None, types.int64)
def _write(builder: Builder, counter: Value, value: Value) -> None:
    builder.store_atomic(value, counter, "release", 8)


@instruction(types.int64, None, types.int64)
def _add(builder: Builder, counter: Value, amount: Value) -> Value:
    """Gives the value before."""
    return builder.atomic_rmw("add", counter, amount, "seq_cst")


@instruction(types.boolean, None, types.int64, types.int64)
def _replace(builder: Builder, counter: Value, old: Value, new: Value) -> Value:
    """Fails if the counter no longer has the old value."""
    return builder.extract_value(builder.cmpxchg(counter, old, new, "seq_cst"), 1)


def _libc(name: str, *parameters: Any) -> Any:
    return instruction(types.int32, *parameters)(lambda b, *args: call_named(b, name, I32, *args))


_clock_gettime = _libc("clock_gettime", types.int32, None)
_mutex_lock = _libc("pthread_mutex_lock", None)
_mutex_unlock = _libc("pthread_mutex_unlock", None)
_condition_wait = _libc("pthread_cond_wait", None, None)
_condition_broadcast = _libc("pthread_cond_broadcast", None)
