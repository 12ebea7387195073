"""Packs a weight matrix into panels, at load."""

from dataclasses import dataclass, replace

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.cpu.amx import best_tile
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, pointer_to, present, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Program, Stage, Thread
from gaudi_serve.kernels.cpu.native.vectors import (
    bits_of,
    from_bits,
    load_floats,
    load_words,
    store_vector,
)
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FORMATS, as_array
from gaudi_serve.kernels.cpu.panels import (
    ESCAPE,
    LARGEST_EXPONENT,
    PANEL,
    STEP,
    TWELVE_BIT_STEP_WORDS,
    TWELVE_BITS,
    encode_twelve_bits,
)
from gaudi_serve.kernels.cpu.tiles import Tile

_PLAIN_STEP_WORDS = 2 * PANEL  # in bfloat16
_MAX_ESCAPE_SHARE = 0.1  # of the steps; with more, twelve bits save too little
_PIECE_ROWS = 16  # of words: a cache line of each source row
_PIECE_WORDS = _PIECE_ROWS * PANEL
_NO_SOURCE = -1


@dataclass(frozen=True, eq=False)
class Matrix(Struct):
    """A panel is its groups of inputs one after another, each padded to whole steps."""

    tile: Tile
    words: Pointer
    starts: Pointer  # [panels + 1]: addresses within `words`
    num_panels: int
    num_groups: int
    group_size: int
    num_steps: int  # in a group
    step_words: int
    scales: Pointer  # [panels, groups, PANEL]
    bias: Pointer  # [panels, PANEL]


@dataclass(frozen=True, eq=False)
class _Packing(Struct):
    source: Pointer  # [outputs, depth] words
    depth: int
    columns: Pointer  # [panels, PANEL]: the row of `source` that each column takes
    factors: Pointer  # [panels, PANEL]: the powers of two that scale them for twelve bits
    num_escapes: Pointer  # [panels]
    starts: Pointer


def pack(
    weight: Tensor,
    operand: type,
    *,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    gated: bool = False,
    compress: bool = True,
) -> Matrix:
    """`operand` is the format of the rows that it will multiply."""
    stored, num_groups = FORMATS[weight.dtype], 1 if scales is None else scales.shape[1]
    group_size = weight.shape[1] // num_groups
    num_steps, step_words = -(-group_size // STEP), weight.itemsize * PANEL
    columns = _columns(len(weight), gated)
    source = _padded_words(weight, num_groups)
    factors, num_escapes = np.ones(columns.shape, np.float32), np.zeros(len(columns), np.int64)
    job = _Packing(source, source.shape[1], columns, factors, num_escapes, num_escapes[:0])

    kernel, sizes = _pack_plainly, np.full(len(columns), num_groups * num_steps * step_words)
    column_scales = np.ones((len(columns), num_groups, PANEL), np.float32)
    if scales is not None:
        column_scales *= _by_column(scales, columns).transpose(0, 2, 1)
    if compress and stored is BFLOAT16:
        Program([Stage(_pack_twelve_bits, job, tasks_each=len(columns))]).run()  # only counts
        if num_escapes.mean() <= _MAX_ESCAPE_SHARE * num_groups * num_steps:
            kernel, stored, step_words = _pack_twelve_bits, TWELVE_BITS, TWELVE_BIT_STEP_WORDS
            sizes = num_groups * num_steps * step_words + num_escapes * _PLAIN_STEP_WORDS
            column_scales /= factors[:, None]
    words = memory.zeros((int(sizes.sum()),), np.int32)
    starts = words.ctypes.data + 4 * np.concatenate([[0], sizes.cumsum()])
    Program([Stage(kernel, replace(job, starts=starts), tasks_each=len(columns))]).run()
    biases = np.zeros(columns.shape, np.float32) if bias is None else _by_column(bias, columns)
    return Matrix(
        best_tile(operand, stored, group_size),
        words,
        memory.constant(starts),
        len(columns),
        num_groups,
        group_size,
        num_steps,
        step_words,
        memory.constant(column_scales),
        memory.constant(biases),
    )


def _columns(num_outputs: int, gated: bool) -> NDArray[np.int64]:
    """A gated panel has gates on its left and their values on its right, to meet in registers."""
    parts = np.arange(num_outputs).reshape(2 if gated else 1, -1)
    width = PANEL // len(parts)
    padded = np.full((len(parts), memory.round_up(parts.shape[1], width)), _NO_SOURCE)
    padded[:, : parts.shape[1]] = parts
    return padded.reshape(len(parts), -1, width).transpose(1, 0, 2).reshape(-1, PANEL).copy()


def _by_column(values: Tensor, columns: NDArray[np.int64]) -> NDArray[np.float32]:
    array = as_array(values.float())
    return np.concatenate([array, np.zeros_like(array[:1])])[columns]


def _padded_words(weight: Tensor, num_groups: int) -> NDArray[np.int32]:
    if padding := -(weight.shape[1] // num_groups) % STEP:
        weight = F.pad(weight.unflatten(1, (num_groups, -1)), (0, padding)).flatten(1)
    return as_array(weight).view(np.int32)


def _pack_plainly(job: _Packing, panel: int, _thread: Thread) -> int:
    target = pointer_to(np.int32, job.starts[panel])
    for first in range(0, job.depth, _PIECE_ROWS):
        _transpose(job, panel, first, target + first * PANEL)
    return 0


@inline
def _transpose(job: _Packing, panel: int, first: int, target: Pointer) -> int:
    """Turns a piece of the source into rows of words, and says how many."""
    num_rows = min(_PIECE_ROWS, job.depth - first)
    for column in range(PANEL):
        output = job.columns[panel * PANEL + column]
        source = job.source + (output * job.depth + first)
        for row in range(num_rows):
            target[row * PANEL + column] = 0 if output == _NO_SOURCE else source[row]
    return num_rows


def _pack_twelve_bits(job: _Packing, panel: int, _thread: Thread) -> int:
    """Without `starts` it writes no panel, but finds the factors and counts the escapes."""
    piece, discarded = stack(np.int32, _PIECE_WORDS), stack(np.int32, TWELVE_BIT_STEP_WORDS)
    writes, num_steps, num_escapes = present(job.starts), job.depth // 2, 0
    if not writes:
        _find_factors(job, panel)
    for first in range(0, job.depth, _PIECE_ROWS):
        for index in range(_transpose(job, panel, first, piece) // 2):
            step, plain, target = first // 2 + index, piece + index * _PLAIN_STEP_WORDS, discarded
            if writes:
                target = pointer_to(np.int32, job.starts[panel]) + step * TWELVE_BIT_STEP_WORDS
            _scale(plain, job.factors + panel * PANEL)
            if encode_twelve_bits(plain, target):
                continue
            if writes:
                distance = (num_steps - step) * TWELVE_BIT_STEP_WORDS
                distance += num_escapes * _PLAIN_STEP_WORDS
                target[0], target[1] = ESCAPE, distance
                for word in range(0, _PLAIN_STEP_WORDS, LANES):
                    store_vector(target + (distance + word), load_words(plain + word))
            num_escapes += 1
    job.num_escapes[panel] = num_escapes
    return 0


@inline
def _find_factors(job: _Packing, panel: int) -> None:
    for column in range(panel * PANEL, (panel + 1) * PANEL):
        if job.columns[column] != _NO_SOURCE:
            weights = pointer_to(BFLOAT16, job.source + job.columns[column] * job.depth)
            largest = np.uint16(0)
            for k in range(2 * job.depth):
                largest = max(largest, np.uint16(weights[k] & 0x7FFF))
            places = LARGEST_EXPONENT - int(largest >> 7)
            job.factors[column] = 1 << min(max(places, 0), 48)  # sums must not overflow


@inline
def _scale(step: Pointer, factors: Pointer) -> None:
    for word in range(0, _PLAIN_STEP_WORDS, LANES):
        pairs, factor = load_words(step + word), load_floats(factors + word % PANEL)
        even, odd = from_bits(pairs << 16) * factor, from_bits(pairs & 0xFFFF0000) * factor
        store_vector(step + word, bits_of(even) >> 16 | bits_of(odd))
