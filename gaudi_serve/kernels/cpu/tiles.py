"""The innermost loop of every product: rows of activations times one panel.

A tile keeps the sums of `TILE_ROWS` rows in registers. With bfloat16 rows it uses AVX-512 BF16,
or AMX; with float32 rows, plain multiply-adds. Each sum takes its inputs in order, whatever the
number of rows, so a row's result never depends on its neighbours.

A few rows decode the panel in registers as they go. More rows first expand it, a piece at a time,
into a buffer that stays in the first-level cache. Meanwhile the next panel is prefetched, at an
even pace, so that memory and arithmetic are busy together.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types

from gaudi_serve.kernels.cpu.native.compiler import compiled, inline
from gaudi_serve.kernels.cpu.native.pointers import (
    Pointer,
    by_reference,
    call,
    holds,
    item_bytes,
    own_register,
    pointer_to,
    prefetch,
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

_EXPANDED_WORDS = 6 * 1024
_STEP_SIZE = STEP * PANEL
_TILE_SIZE = TILE_ROWS * PANEL
ANY_NUMBER = 1 << 30


class Detour(NamedTuple):
    """Memory from `start` on, which continues `gap` bytes further once it reaches `edge`."""

    start: int
    edge: int
    gap: int


class Ahead(NamedTuple):
    """Memory to prefetch: what is needed next, and what is needed later, if there is time."""

    address: int
    num_bytes: int
    later: Detour
    num_later_bytes: int


class _Prefetch(NamedTuple):
    """One tile's part of that. A pace is the bytes from one prefetch to the next."""

    address: int
    pace: int
    later: Detour
    later_pace: int


@inline
def soon(address: int, num_bytes: int) -> Ahead:
    return Ahead(address, num_bytes, Detour(address, address, 0), 0)


@inline
def _skip(later: Detour, num_bytes: int) -> Detour:
    return Detour(later.start + num_bytes, later.edge, later.gap)


@inline
def part_of(ahead: Ahead, index: int, num_parts: int) -> Ahead:
    if num_parts == 1:
        return ahead
    size, later_size = ahead.num_bytes // num_parts, ahead.num_later_bytes // num_parts
    later = _skip(ahead.later, index * later_size)
    return Ahead(ahead.address + index * size, size, later, later_size)


@dataclass(frozen=True, eq=False)
class Tile(Struct):
    """The addresses of the compiled functions for one format of rows and one of panels."""

    direct: int
    max_direct_rows: int
    expand: int
    plain: int  # for the expanded panel
    depth_multiple: int = STEP


@cache
def vector_tile(operand: type, stored: type) -> Tile:
    direct = compile_sweep(sweep, operand, stored)
    # Beside the dot products there is time to decode for each tile anew, except from FP8.
    if stored is operand or (operand is BFLOAT16 and stored is not FP8):
        return Tile(direct, ANY_NUMBER, 0, direct)
    plain = compile_sweep(sweep, operand, operand)
    return Tile(direct, TILE_ROWS, compile_expand(operand, stored), plain)


def compile_sweep(function: Callable[..., int], operand: type, stored: type) -> int:
    x, panel, out = _pair(Rows, operand), _pair(Panel, stored), _pair(Rows, FLOAT32)
    count, ahead = types.int64, typeof(Ahead(0, 0, Detour(0, 0, 0), 0))
    arguments = types.Tuple((x, count, panel, count, out, count, ahead))
    return compiled(function, types.CPointer(arguments)).address


def compile_expand(operand: type, stored: type) -> int:
    target = numba_type(np.dtype(operand))
    return compiled(_expand, _pair(Panel, stored), types.int64, target).address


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
    expanded = Panel(stack(np.int32, _EXPANDED_WORDS), item_bytes(x.data) * PANEL)
    most = _EXPANDED_WORDS // expanded.step_words
    num_pieces = (num_steps + most - 1) // most
    for index in range(num_pieces):
        done, count = index * most, min(most, num_steps - index * most)
        piece = Panel(pointer_to(np.int32, panel.data) + done * panel.step_words, panel.step_words)
        call(tile.expand, (piece, count, expanded.data))
        rows, part = Rows(x.data + done * STEP, x.stride), part_of(ahead, index, num_pieces)
        _sweep_at(tile.plain, (rows, num_rows, expanded, count, out, accumulate + done, part))


@inline
def _sweep_at(function: int, arguments: tuple) -> None:
    # Numba's C wrapper would copy so many arguments in a way that waits for all earlier stores.
    call(function, (by_reference(arguments),))


def _expand(panel: Panel, num_steps: int, target: Pointer) -> int:
    for step in range(num_steps):
        decode(panel, step, target + step * _STEP_SIZE)
    return 0


def sweep(arguments: Pointer) -> int:
    x, num_rows, panel, num_steps, out, accumulate, ahead = arguments[0]
    num_tiles = (num_rows + TILE_ROWS - 1) // TILE_ROWS
    least, num_larger = divmod(num_rows, num_tiles)  # even tiles: a thin one would idle
    pace = _pace(ahead.num_bytes, num_tiles * num_steps * _lines_in_step(panel))
    later_pace = _pace(ahead.num_later_bytes, num_tiles * num_steps)
    first = 0
    for index in range(num_tiles):
        count = least + (index < num_larger)
        rows = Rows(x.data + first * x.stride, x.stride)
        sums = Rows(out.data + first * out.stride, out.stride)
        part = _Prefetch(
            ahead.address + index * num_steps * _lines_in_step(panel) * pace,
            pace,
            _skip(ahead.later, index * num_steps * later_pace),
            min(later_pace, CACHE_LINE_BYTES),
        )
        # With its count a constant, each copy of the tile is unrolled and keeps to registers.
        if count == 1:
            _tile(rows, 1, panel, num_steps, sums, accumulate, part)
        elif count == 2:
            _tile(rows, 2, panel, num_steps, sums, accumulate, part)
        elif count == 3:
            _tile(rows, 3, panel, num_steps, sums, accumulate, part)
        elif count == 4:
            _tile(rows, 4, panel, num_steps, sums, accumulate, part)
        elif count == 5:
            _tile(rows, 5, panel, num_steps, sums, accumulate, part)
        elif count == 6 or TILE_ROWS == 6:
            _tile(rows, 6, panel, num_steps, sums, accumulate, part)
        elif count == 7:
            _tile(rows, 7, panel, num_steps, sums, accumulate, part)
        else:
            _tile(rows, 8, panel, num_steps, sums, accumulate, part)
        first += count
    return 0


@inline
def _tile(
    x: Rows,
    num_rows: int,
    panel: Panel,
    num_steps: int,
    out: Rows,
    accumulate: int,
    ahead: _Prefetch,
) -> None:
    sums, weights = stack(FLOAT32, _TILE_SIZE), stack(x.data, _STEP_SIZE)
    rows = stack(np.int64, TILE_ROWS)
    for row in range(TILE_ROWS):
        rows[row] = own_register(x.data + row * x.stride)
        for side in (0, LANES):
            start = floats(0.0)
            if accumulate and row < num_rows:
                start = load_floats(out.data + (row * out.stride + side))
            store_vector(sums + (row * PANEL + side), start)
    num_lines = _lines_in_step(panel)
    for step in range(num_steps):
        for line in range(num_lines):
            prefetch(ahead.address + (step * num_lines + line) * ahead.pace)
        if num_rows > 4:
            later = ahead.later.start + step * ahead.later_pace
            prefetch(later + (ahead.later.gap if later >= ahead.later.edge else 0))
        decode(panel, step, weights)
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
def _pace(num_bytes: int, num_prefetches: int) -> int:
    return (num_bytes + num_prefetches - 1) // num_prefetches


@inline
def _lines_in_step(panel: Panel) -> int:
    bits = 12 if holds(panel.data, TWELVE_BITS) else 8 * item_bytes(panel.data)
    return (_STEP_SIZE * bits // 8 + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES


@inline
def _add_products(rows: Pointer, num_rows: int, step: int, word: int, weights: Pointer, sums: Pointer) -> None:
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
