"""Zeroed, aligned arrays that take memory only as they are touched.

Kernels read whole vectors, so they may read a little past an array's end. Every array is followed
by readable bytes, whose values reach no result.
"""

import contextlib
import math
import mmap
import threading

import numpy as np
from numpy.typing import DTypeLike

from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES

_CHUNK_BYTES = 64 << 20
_OVERREAD_BYTES = 256


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(shape: tuple[int, ...], dtype: DTypeLike, *, huge_pages: bool = True) -> np.ndarray:
    """An array with a mapping of its own, for what is large and may stay mostly unused."""
    count = math.prod(shape)
    size = count * np.dtype(dtype).itemsize + _OVERREAD_BYTES
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class _Arena:
    """Lays arrays end to end, so that small ones too lie on huge pages."""

    def __init__(self) -> None:
        self._free: np.ndarray = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > _CHUNK_BYTES // 4:
            return reserve(shape, dtype)
        with self._lock:
            if size > len(self._free):
                self._free = reserve((_CHUNK_BYTES,), np.uint8)
            taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE_BYTES) :]
        return taken.view(dtype).reshape(shape)


zeros = _Arena().zeros


def constant(values: np.ndarray) -> np.ndarray:
    """An aligned copy that cannot be written to."""
    copy = zeros(values.shape, values.dtype)
    copy[...] = values
    copy.flags.writeable = False
    return copy
