"""AMX's instructions in plain compiled code, after Intel's definitions. For one thread only."""

import numba
import numpy as np
from numba import types

from gaudi_serve.kernels.cpu.native.pointers import pointer_to

STATE = np.zeros(64 + 8 * 1024, np.uint8)  # the configuration, then the registers
FAULTS = np.zeros(1, np.int64)  # where the CPU would raise #GP or #UD
_STATE, _FAULTS = STATE.ctypes.data, FAULTS.ctypes.data


@numba.njit
def require(condition):
    pointer_to(np.int64, _FAULTS)[0] += not condition


@numba.njit
def describe(register):
    """Its rows, its words in a row, and its data."""
    config = pointer_to(np.uint8, _STATE)
    rows, row_bytes = config[48 + register], pointer_to(np.uint16, _STATE + 16)[register]
    require(config[0] == 1 and 0 < rows <= 16 and 0 < row_bytes <= 64 and row_bytes % 4 == 0)
    return rows, row_bytes // 4, pointer_to(np.float32, _STATE + 64 + 1024 * register)


@numba.njit
def load_config(config):
    for at in range(64 + 8 * 1024):
        pointer_to(np.uint8, _STATE)[at] = config[at] if at < 64 else 0
    for at in range(64):
        require(config[at] == 0 or at == 0 or 16 <= at < 32 or 48 <= at < 56)


@numba.njit
def clear_tile(register):
    data = describe(register)[2]
    for at in range(256):
        data[at] = 0


@numba.njit
def load_tile(register, base, stride):
    rows, words, data = describe(register)
    for row in range(rows):
        source = pointer_to(np.float32, pointer_to(np.uint8, base) + row * stride)
        for word in range(words):
            data[16 * row + word] = source[word]


@numba.njit
def store_tile(register, base, stride):
    rows, words, data = describe(register)
    for row in range(rows):
        target = pointer_to(np.float32, pointer_to(np.uint8, base) + row * stride)
        for word in range(words):
            target[word] = data[16 * row + word]


@numba.njit
def bfloat16(data, index):
    return np.uint32(pointer_to(np.uint16, data)[index] << 16).view(np.float32)


@numba.njit
def add_tile_product(sums, left, right):
    (rows, columns, c), (a_rows, depth, a) = describe(sums), describe(left)
    b_rows, b_columns, b = describe(right)
    require(a_rows == rows and b_rows == depth and b_columns == columns)
    require(sums != left and sums != right and left != right)
    for m in range(rows):
        for k in range(depth):
            for n in range(columns):
                for half in range(2):
                    x, w = bfloat16(a, 32 * m + 2 * k + half), bfloat16(b, 32 * k + 2 * n + half)
                    c[16 * m + n] += x * w


INSTRUCTIONS = (load_config, clear_tile, load_tile, store_tile, add_tile_product)


def compile_uncached(function, *argument_types):
    """The emulation must never reach the cache of real kernels."""
    return numba.cfunc(types.int64(*argument_types), error_model="numpy")(function)
