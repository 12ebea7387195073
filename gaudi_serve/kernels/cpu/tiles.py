"""The innermost loop of every product: rows of activations times one panel.

A tile keeps the sums of `TILE_ROWS` rows in registers. With bfloat16 rows it uses AVX-512 BF16,
or AMX; with float32 rows, plain multiply-adds. Each sum takes its inputs in order, whatever the
number of rows, so a row's result never depends on its neighbours.

A few rows decode the panel in registers as they go. For more it is *expanded* once, into a plain
copy that stays in the caches. Meanwhile the next panel is prefetched, at an even pace, so that
memory and arithmetic are busy together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types

from gaudi_serve.kernels.cpu.ahead import (
    Ahead,
    Detour,
    Paced,
    beyond,
    from_step,
    part_of,
    prefetch_later,
    prefetch_next,
    spread,
)
from gaudi_serve.kernels.cpu.native.compiler import compiled, inline
from gaudi_serve.kernels.cpu.native.pointers import (
    Pointer,
    by_reference,
    call,
    holds,
    item_bytes,
    own_register,
    pointer_to,
    present,
    stack,
)
from gaudi_serve.kernels.cpu.native.structs import Struct, numba_type
from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES, HAS_BFLOAT16, LANES, TILE_ROWS
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    dot_pairs,
    floats,
    fma,
    from_bits,
    in_order,
    load_floats,
    load_words,
    store_vector,
    words,
)
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FLOAT32, FP8
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, TWELVE_BITS, Panel, Rows, decode

_SMALL_PIECE_WORDS, _LARGE_PIECE_WORDS = 6 * 1024, 24 * 1024  # for first- and second-level caches
_STEP_SIZE = STEP * PANEL
_TILE_SIZE = TILE_ROWS * PANEL
ANY_NUMBER = 1 << 30


@dataclass(frozen=True, eq=False)
class Tile(Struct):
    """The addresses of the compiled functions for one format of rows and one of panels."""

    direct: int
    max_direct_rows: int
    expand: int  # gives the number of rows that it has multiplied on the way
    plain: int  # for the expanded panel
    depth_multiple: int = STEP
    piece_words: int = _SMALL_PIECE_WORDS  # a deeper panel is expanded in pieces


class _Work(NamedTuple):
    x: Rows
    panel: Panel
    num_steps: int
    out: Rows
    accumulate: int
    ahead: Paced


@cache
def vector_tile(operand: type, stored: type) -> Tile:
    direct = compile_sweep(sweep, operand, stored)
    if stored is operand:
        return Tile(direct, ANY_NUMBER, 0, direct)
    plain = compile_sweep(sweep, operand, operand)
    if operand is not BFLOAT16 or stored is FP8:
        return Tile(direct, TILE_ROWS, compile_sweep(expand, operand, stored, expands=True), plain)
    # Beside the dot products there is time to decode: for a few tiles anew, or else in the first.
    first_tile = compile_sweep(_expand_in_first_tile, operand, stored, expands=True)
    return Tile(direct, 4 * TILE_ROWS, first_tile, plain, piece_words=_LARGE_PIECE_WORDS)


def compile_sweep(
    function: Callable[..., int], operand: type, stored: type, *, expands: bool = False
) -> int:
    x, panel, out = _pair(Rows, operand), _pair(Panel, stored), _pair(Rows, FLOAT32)
    count, ahead = types.int64, typeof(Ahead(0, 0, Detour(0, 0, 0), 0))
    second = numba_type(np.dtype(operand)) if expands else count  # the copy, or the number of rows
    arguments = types.Tuple((x, second, panel, count, out, count, ahead))
    return compiled(function, types.CPointer(arguments)).address


def _pair(kind: type, element: type) -> Any:
    return types.NamedTuple((numba_type(np.dtype(element)), types.int64), kind)


@inline
def multiply(
    tile: Tile,
    x: Rows,
    num_rows: int,
    panel: Panel,
    num_steps: int,
    out: Rows,
    accumulate: int,
    ahead: Ahead,
) -> None:
    """out[:num_rows, :PANEL] = x[:num_rows, :num_steps * STEP] @ panel, added if `accumulate`."""
    if num_rows <= tile.max_direct_rows:
        _sweep_at(tile.direct, (x, num_rows, panel, num_steps, out, accumulate, ahead))
        return
    copy = Panel(
        pointer_to(x.data, stack(np.int32, _LARGE_PIECE_WORDS)), item_bytes(x.data) * PANEL
    )
    most = tile.piece_words // copy.step_words
    num_pieces = (num_steps + most - 1) // most
    for index in range(num_pieces):
        done, count = index * most, min(most, num_steps - index * most)
        piece = Panel(pointer_to(np.int32, panel.data) + done * panel.step_words, panel.step_words)
        rows, part = Rows(x.data + done * STEP, x.stride), part_of(ahead, index, num_pieces)
        adds = accumulate + done
        first = _sweep_at(tile.expand, (rows, copy.data, piece, count, out, adds, part))
        rows, sums = _from_row(rows, first), _from_row(out, first)
        part = beyond(part, count if first else 0)
        _sweep_at(tile.plain, (rows, num_rows - first, copy, count, sums, adds, part))


@inline
def _from_row(rows: Rows, first: int) -> Rows:
    return Rows(rows.data + first * rows.stride, rows.stride)


@inline
def _sweep_at(function: int, arguments: tuple) -> int:
    # Numba's C wrapper would copy so many arguments in a way that waits for all earlier stores.
    return call(function, (by_reference(arguments),))


def expand(arguments: Pointer) -> int:
    _, copy, panel, num_steps, _, _, _ = arguments[0]
    for step in range(num_steps):
        decode(panel, step, copy + step * _STEP_SIZE)
    return 0


def _expand_in_first_tile(arguments: Pointer) -> int:
    x, copy, panel, num_steps, out, accumulate, ahead = arguments[0]
    work = _Work(x, panel, num_steps, out, accumulate, spread(ahead, num_steps, 1))
    _tile(work, TILE_ROWS, 1, True, copy)
    return TILE_ROWS


def sweep(arguments: Pointer) -> int:
    """Each call of `_tile` has constant sizes, so that it is unrolled and keeps to registers."""
    x, num_rows, panel, num_steps, out, accumulate, ahead = arguments[0]
    num_tiles, num_lines = (num_rows + TILE_ROWS - 1) // TILE_ROWS, _lines_in_step(panel)
    paced, no_copy = spread(ahead, num_tiles * num_steps, num_lines), pointer_to(x.data, 0)
    work = _Work(x, panel, num_steps, out, accumulate, paced)
    # Many rows need few prefetches, and each one costs, above all on a core that is shared.
    while paced.pace <= CACHE_LINE_BYTES and num_rows > (TILE_ROWS - 1) * num_tiles:
        if paced.later_pace:
            _tile(work, TILE_ROWS, 1, True, no_copy)
        else:
            _tile(work, TILE_ROWS, 1, False, no_copy)
        work, num_rows, num_tiles = _after(work, TILE_ROWS), num_rows - TILE_ROWS, num_tiles - 1
    while num_tiles:
        count = (num_rows + num_tiles - 1) // num_tiles  # even tiles: a thin one would idle
        if count == 1:
            _tile(work, 1, num_lines, False, no_copy)
        elif count == 2:
            _tile(work, 2, num_lines, False, no_copy)
        elif count == 3:
            _tile(work, 3, num_lines, False, no_copy)
        elif count == 4:
            _tile(work, 4, num_lines, False, no_copy)
        elif count == 5:
            _tile(work, 5, num_lines, True, no_copy)
        elif count == 6 or TILE_ROWS == 6:
            _tile(work, 6, num_lines, True, no_copy)
        elif count == 7:
            _tile(work, 7, num_lines, True, no_copy)
        else:
            _tile(work, 8, num_lines, True, no_copy)
        work, num_rows, num_tiles = _after(work, count), num_rows - count, num_tiles - 1
    return 0


@inline
def _after(work: _Work, num_rows: int) -> _Work:
    x, out = _from_row(work.x, num_rows), _from_row(work.out, num_rows)
    ahead = from_step(work.ahead, work.num_steps)
    return _Work(x, work.panel, work.num_steps, out, work.accumulate, ahead)


@inline
def _tile(work: _Work, num_rows: int, num_lines: int, with_later: bool, copy: Pointer) -> None:
    x, panel, num_steps, out, accumulate, ahead = work
    sums, weights = stack(FLOAT32, _TILE_SIZE), stack(x.data, _STEP_SIZE)
    rows = stack(np.int64, TILE_ROWS)
    for row in range(TILE_ROWS):
        rows[row] = own_register(x.data + row * x.stride)
        for side in (0, LANES):
            start = floats(0.0)
            if accumulate and row < num_rows:
                start = load_floats(out.data + (row * out.stride + side))
            store_vector(sums + (row * PANEL + side), start)
    for step in range(num_steps):
        prefetch_next(ahead, step, num_lines)
        if with_later:
            prefetch_later(ahead, step)
        decode(panel, step, weights)
        if present(copy):
            for at in range(0, _STEP_SIZE, 4 * LANES // item_bytes(copy)):
                store_vector(copy + (step * _STEP_SIZE + at), load_words(weights + at))
        _add_products(rows, num_rows, step, 0, weights, sums)
        _add_products(rows, num_rows, step, 1, weights, sums)
        if holds(x.data, FLOAT32):
            _add_products(rows, num_rows, step, 2, weights, sums)
            _add_products(rows, num_rows, step, 3, weights, sums)
    for row in range(TILE_ROWS):
        for side in (0, LANES):
            if row < num_rows:
                total = load_floats(sums + (row * PANEL + side))
                store_vector(out.data + (row * out.stride + side), total)


@inline
def _lines_in_step(panel: Panel) -> int:
    bits = 12 if holds(panel.data, TWELVE_BITS) else 8 * item_bytes(panel.data)
    return (_STEP_SIZE * bits // 8 + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES


@inline
def _add_products(
    rows: Pointer, num_rows: int, step: int, word: int, weights: Pointer, sums: Pointer
) -> None:
    """Adds the products of one word of each row with one row of words of the decoded step."""
    columns = pointer_to(np.int32, weights) + word * PANEL
    left, right = load_words(columns), load_words(columns + LANES)
    for row in range(TILE_ROWS):
        if row < num_rows:
            value = words(pointer_to(np.int32, pointer_to(weights, rows[row]) + step * STEP)[word])
            _add_product(weights, value, left, sums + row * PANEL)
            _add_product(weights, value, right, sums + (row * PANEL + LANES))


_dot_pairs = dot_pairs if HAS_BFLOAT16 else inline(lambda _a, _b, sums: sums)  # never reached


@inline
def _add_product(kind: Pointer, a: Vector, b: Vector, sums: Pointer) -> None:
    if holds(kind, BFLOAT16):
        store_vector(sums, in_order(_dot_pairs(a, b, load_floats(sums))))
    else:
        store_vector(sums, in_order(fma(from_bits(a), from_bits(b), load_floats(sums))))
