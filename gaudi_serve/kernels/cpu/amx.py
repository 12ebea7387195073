"""The tile for Intel's AMX, and the choice between it and the vector tile.

AMX has eight registers of up to 16 rows by 64 bytes, which multiply 32 rows by a panel:

                     weights: 6   7      (32 inputs, as 16 rows of pairs)
    inputs: 4        sums:    0   1      (the first 16 rows)
            5                 2   3      (the others, if there are any)
"""

import ctypes
import logging
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin

from gaudi_serve.kernels.cpu.ahead import soon
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import (
    I8,
    Builder,
    Pointer,
    Value,
    call_named,
    overload_operator,
    pointer_to,
    prefetch,
    stack,
)
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES, HAS_AMX
from gaudi_serve.kernels.cpu.native.threads import Program, Stage, Thread
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FLOAT32, as_array
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, Panel, Rows
from gaudi_serve.kernels.cpu.tiles import (
    ANY_NUMBER,
    Tile,
    compile_sweep,
    expand,
    multiply,
    vector_tile,
)

_ROWS, _DEPTH, _HALF = 16, 32, 16  # of a register: rows, bfloat16 inputs, columns
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
_TRIAL_ROWS, _TRIAL_DEPTH = (1, 16, 17, 45), 3 * _DEPTH


def best_tile(operand: type, stored: type, depth: int) -> Tile:
    """The fastest tile for panels whose depth is a multiple of `depth`."""
    if operand is BFLOAT16 and depth % _DEPTH == 0 and amx_works():
        return amx_tile(stored)
    return vector_tile(operand, stored)


@cache
def amx_tile(stored: type) -> Tile:
    """It serves a single row too, as the vector tile would round that row differently."""
    plain = compile_sweep(sweep, BFLOAT16, BFLOAT16)
    if stored is BFLOAT16:
        return Tile(plain, ANY_NUMBER, 0, plain, _DEPTH)
    return Tile(0, 0, compile_sweep(expand, BFLOAT16, stored, expands=True), plain, _DEPTH)


@cache
def amx_works() -> bool:
    """The CPU has it, Linux allows it, and it gives the vector tile's results."""
    if not (HAS_AMX and sys.platform == "linux"):
        return False
    allowed = ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0
    if allowed and agrees_with_vector_tile(amx_tile(BFLOAT16)):
        return True
    problem = "failed its self-test" if allowed else "is not allowed by the operating system"
    logging.getLogger(__name__).warning("AMX %s, so the slower vector tile is used", problem)
    return False


def sweep(arguments: Pointer) -> int:
    x, num_rows, panel, num_steps, out, accumulate, ahead = arguments[0]
    depth, configured, fetched = num_steps * STEP, 0, 0
    num_passes = (num_rows + 2 * _ROWS - 1) // (2 * _ROWS) * (depth // _DEPTH)
    num_lines = ahead.num_bytes // (CACHE_LINE_BYTES * num_passes) + 1
    for first in range(0, num_rows, 2 * _ROWS):
        count = min(2 * _ROWS, num_rows - first)
        if count != configured:
            _configure(count)
            configured = count
        sums, has_lower = Rows(out.data + first * out.stride, out.stride), count > _ROWS
        if accumulate:
            _load_sums(sums, has_lower)
        else:
            _clear_sums()
        for k in range(0, depth, _DEPTH):
            for _ in range(num_lines):
                prefetch(ahead.address + fetched)
                fetched += CACHE_LINE_BYTES
            weights = pointer_to(np.int32, panel.data) + k // STEP * panel.step_words
            inputs = Rows(x.data + (first * x.stride + k), x.stride)
            _add_products(inputs, Rows(weights, panel.step_words // 2), has_lower)
        _store_sums(sums, has_lower)
    return 0


@inline
def _configure(num_rows: int) -> None:
    """Byte 0 is the palette. From 16 on are the registers' widths, and from 48 their heights."""
    config = stack(np.uint8, 64)
    for at in range(64):
        config[at] = 0
    config[0] = 1
    upper, lower = min(num_rows, _ROWS), max(num_rows - _ROWS, 1)
    for register, height in enumerate((upper, upper, lower, lower, upper, lower, _ROWS, _ROWS)):
        config[16 + 2 * register], config[48 + register] = 64, height
    load_config(config)


@inline
def _add_products(x: Rows, weights: Rows, has_lower: bool) -> None:
    load_tile(4, x.data, 2 * x.stride)
    load_tile(6, weights.data, 4 * weights.stride)
    add_tile_product(0, 4, 6)
    load_tile(7, weights.data + _HALF, 4 * weights.stride)
    add_tile_product(1, 4, 7)
    if has_lower:
        load_tile(5, x.data + _ROWS * x.stride, 2 * x.stride)
        add_tile_product(2, 5, 6)
        add_tile_product(3, 5, 7)


@inline
def _clear_sums() -> None:
    clear_tile(0)
    clear_tile(1)
    clear_tile(2)
    clear_tile(3)


@inline
def _load_sums(sums: Rows, has_lower: bool) -> None:
    load_tile(0, sums.data, 4 * sums.stride)
    load_tile(1, sums.data + _HALF, 4 * sums.stride)
    if has_lower:
        load_tile(2, sums.data + _ROWS * sums.stride, 4 * sums.stride)
        load_tile(3, sums.data + (_ROWS * sums.stride + _HALF), 4 * sums.stride)


@inline
def _store_sums(sums: Rows, has_lower: bool) -> None:
    store_tile(0, sums.data, 4 * sums.stride)
    store_tile(1, sums.data + _HALF, 4 * sums.stride)
    if has_lower:
        store_tile(2, sums.data + _ROWS * sums.stride, 4 * sums.stride)
        store_tile(3, sums.data + (_ROWS * sums.stride + _HALF), 4 * sums.stride)


def _amx(name: str, num_registers: int) -> Any:
    """It takes registers as literal numbers, then perhaps a pointer and a stride in bytes."""

    def placeholder(*_: Any) -> None: ...

    def typer(*given: Any) -> Any:
        literal = all(isinstance(kind, types.IntegerLiteral) for kind in given[:num_registers])
        return types.void(*given) if literal else None

    @lower_builtin(placeholder, types.VarArg(types.Any))
    def lower(context: Any, builder: Builder, signature: Any, values: Any) -> Value:
        registers = [I8(kind.literal_value) for kind in signature.args[:num_registers]]
        others = values[num_registers:]
        pointer = [builder.bitcast(value, I8.as_pointer()) for value in others[:1]]
        call_named(builder, f"llvm.x86.{name}", ir.VoidType(), *registers, *pointer, *others[1:])
        return context.get_dummy_value()

    overload_operator(placeholder, typer)
    return placeholder


load_config = _amx("ldtilecfg", 0)
clear_tile = _amx("tilezero", 1)
load_tile = _amx("tileloadd64", 1)
store_tile = _amx("tilestored64", 1)
add_tile_product = _amx("tdpbf16ps", 3)


@dataclass(frozen=True, eq=False)
class _Trial(Struct):
    tile: Tile
    num_rows: int
    x: Pointer
    panel: Pointer
    out: Pointer


def agrees_with_vector_tile(tile: Tile) -> bool:
    # Small integers have exact sums in any order.
    shape, random = (2, max(_TRIAL_ROWS), _TRIAL_DEPTH), torch.Generator().manual_seed(0)
    x, panel = as_array(torch.randint(-8, 9, shape, generator=random).bfloat16())
    results = np.ones((2, len(_TRIAL_ROWS), len(x), PANEL), FLOAT32)
    for tried, outs in zip((tile, vector_tile(BFLOAT16, BFLOAT16)), results, strict=True):
        for num_rows, out in zip(_TRIAL_ROWS, outs, strict=True):
            Program([Stage(_try, _Trial(tried, num_rows, x, panel, out))]).run()
    return np.array_equal(*results)


def _try(job: _Trial, _task: int, _thread: Thread) -> int:
    x, panel, out = Rows(job.x, _TRIAL_DEPTH), Panel(job.panel, 2 * PANEL), Rows(job.out, PANEL)
    for again in range(2):
        multiply(job.tile, x, job.num_rows, panel, _TRIAL_DEPTH // STEP, out, again, soon(0, 0))
    return 0
