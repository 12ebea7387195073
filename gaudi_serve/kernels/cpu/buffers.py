"""Activations in memory: one row for each token of a batch."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, item_bytes, prefetch, prefetch_to_write
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES
from gaudi_serve.kernels.cpu.panels import PANEL
from gaudi_serve.kernels.host import usable_cores

MAX_RUN_ROWS = 128  # their activations stay in the second-level cache while the panels pass by
BUNDLE_ROWS = 8  # a task of a kernel that works row by row
FIRST_ROW, NUM_ROWS, MATRIX, RUN_FIELDS = range(4)


@dataclass(frozen=True, eq=False)
class Buffer(Struct):
    """Columns past `width` hold zeros, unless their row is not finite anyway."""

    data: Pointer  # [rows, stride]
    stride: int
    width: int

    @classmethod
    def empty(cls, num_rows: int, width: int, dtype: type) -> "Buffer":
        # The extra panel also keeps rows of a round width out of each other's cache sets.
        stride = memory.round_up(width, PANEL) + PANEL
        return cls(memory.zeros((num_rows, stride), dtype), stride, width)

    @classmethod
    def absent(cls, dtype: type) -> "Buffer":
        return cls(np.empty(0, dtype), 0, 0)


@inline
def row_of(buffer: Buffer, row: int) -> Pointer:
    return buffer.data + row * buffer.stride


@inline
def prefetch_all(first: Pointer, count: int) -> None:
    """For what an earlier stage wrote, which may lie in another core's cache."""
    for at in range(0, count, CACHE_LINE_BYTES // item_bytes(first)):
        prefetch(first + at)


@inline
def claim_all(first: Pointer, count: int) -> None:
    for at in range(0, count, CACHE_LINE_BYTES // item_bytes(first)):
        prefetch_to_write(first + at)


def counter() -> NDArray[np.int64]:
    return np.zeros(1, np.int64)


@dataclass(frozen=True, eq=False)
class Runs(Struct):
    """Ranges of rows, each to be multiplied by one matrix."""

    table: Pointer  # [runs, RUN_FIELDS]
    count: Pointer

    @classmethod
    def empty(cls, capacity: int) -> "Runs":
        return cls(np.zeros((capacity, RUN_FIELDS), np.int64), counter())

    def fill(self, table: NDArray[np.int64]) -> None:
        self.count[0] = len(table)
        self.table[: len(table)] = table


@cache
def even_runs(num_rows: int, num_threads: int = 1) -> NDArray[np.int64]:
    num_runs = -(-num_rows // MAX_RUN_ROWS)
    if num_rows >= num_threads * MAX_RUN_ROWS // 2:
        num_runs = memory.round_up(num_runs, num_threads)  # each core keeps to its own rows
    size = memory.round_up(-(-num_rows // num_runs), 8) if num_rows else 1
    runs = [(first, min(size, num_rows - first), 0) for first in range(0, num_rows, size)]
    return np.array(runs, np.int64).reshape(-1, RUN_FIELDS)


@dataclass(frozen=True, eq=False)
class RowSet(Struct):
    """The first `count[0]` rows of every buffer, divided into tasks."""

    count: Pointer
    num_bundles: Pointer
    runs: Runs
    adapter_runs: Runs  # the rows that have an adapter, by adapter

    @classmethod
    def empty(cls, capacity: int) -> "RowSet":
        return cls(counter(), counter(), Runs.empty(capacity), Runs.empty(capacity))

    def resize(self, num_rows: int) -> None:
        if num_rows != self.count[0]:
            self.count[0], self.num_bundles[0] = num_rows, -(-num_rows // BUNDLE_ROWS)
            self.runs.fill(even_runs(num_rows, usable_cores()))


@inline
def bundle(rows: RowSet, task: int) -> range:
    return range(task * BUNDLE_ROWS, min((task + 1) * BUNDLE_ROWS, rows.count[0]))
