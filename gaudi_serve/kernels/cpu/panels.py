"""The layout of whatever is multiplied from the right: weights, cached keys and cached values.

A *panel* is `PANEL` output columns, two vectors wide, over the whole depth of inputs. It is stored
in *steps* of four inputs. Each 32-bit word holds as many neighbouring inputs of one column as
fit, so a step has four rows of words in float32, two in bfloat16 and one in 8 bits:

    bfloat16    column 0   column 1   ...
    step 0      [k0 k1]    [k0 k1]
                [k2 k3]    [k2 k3]
    step 1      [k4 k5]    [k4 k5]

That is the order in which both AVX-512 BF16 and AMX want their operand.

TWELVE_BITS holds bfloat16 weights without loss. Each column is scaled by a power of two, after
which nearly every exponent begins with the bits 1000. Those four bits need no storing, so three
of a step's four vectors carry the fourth in their place. A step with a smaller weight is an
*escape*: it holds a mark and the distance to a plain copy at the end of its panel.
"""

from typing import NamedTuple

import numpy as np

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, holds, pointer_to
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    any_lane,
    bits_of,
    from_integers,
    in_register,
    load_words,
    shift_signed,
    store_vector,
)
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FLOAT32, INT8, from_fp8

PANEL = 2 * LANES
STEP = 4

TWELVE_BITS = np.int16  # only a name for the format
TWELVE_BIT_STEP_WORDS = 3 * LANES
LARGEST_EXPONENT = 0b1000_1111  # of a scaled column
ESCAPE = 0x7FFF7FFF
_KEPT, _IMPLIED = 0x87FF87FF, 0x40004000
_FROM_A, _FROM_C = 0x00780078, 0x80078007  # bits of the fourth vector; the second has the others


class Rows(NamedTuple):
    data: Pointer
    stride: int  # elements from one row to the next


class Panel(NamedTuple):
    data: Pointer
    step_words: int  # fewer than usual in a narrow panel, whose other columns come out as junk


@inline
def decode(panel: Panel, step: int, target: Pointer) -> None:
    """Writes one step in the target's format, float32 or bfloat16, with rows of `PANEL` words."""
    source = pointer_to(np.int32, panel.data) + step * panel.step_words
    if holds(panel.data, TWELVE_BITS):
        _decode_twelve_bits(source, target)
        return
    for side in (0, LANES):
        if holds(panel.data, FLOAT32):
            for row in range(4):
                words = load_words(source + (row * (panel.step_words >> 2) + side))
                store_vector(target + (row * PANEL + side), words)
        elif holds(panel.data, BFLOAT16):
            _put_pairs(target, 0, side, load_words(source + side))
            _put_pairs(target, 1, side, load_words(source + ((panel.step_words >> 1) + side)))
        else:
            words = load_words(source + side)
            for pair in range(2):
                even = _widen(panel.data, words << 24 - 16 * pair)
                odd = _widen(panel.data, words << 16 - 16 * pair)
                _put_floats(target, pair, side, even, odd)


@inline
def _widen(kind: Pointer, top_bytes: Vector) -> Vector:
    """The bits of the float32 that equals the top byte. They fit bfloat16 too."""
    if holds(kind, INT8):
        return bits_of(from_integers(shift_signed(top_bytes, 24)))
    return bits_of(from_fp8(top_bytes))


@inline
def _put_pairs(target: Pointer, pair: int, side: int, words: Vector) -> None:
    if holds(target, BFLOAT16):
        store_vector(target + 2 * (pair * PANEL + side), words)
    else:
        _put_floats(target, pair, side, words << 16, words & 0xFFFF0000)


@inline
def _put_floats(target: Pointer, pair: int, side: int, even: Vector, odd: Vector) -> None:
    if holds(target, BFLOAT16):
        store_vector(target + 2 * (pair * PANEL + side), even >> 16 | odd)
    else:
        store_vector(target + (2 * pair * PANEL + side), even)
        store_vector(target + ((2 * pair + 1) * PANEL + side), odd)


@inline
def _decode_twelve_bits(source: Pointer, target: Pointer) -> None:
    kept, implied = in_register(_KEPT), in_register(_IMPLIED)
    from_a, from_c = in_register(_FROM_A), in_register(_FROM_C)
    if source[0] == ESCAPE:
        a, b, c, d = _four_vectors(source + source[1])
    else:
        a, b, c = load_words(source), load_words(source + LANES), load_words(source + 2 * LANES)
        d = _blend(from_c, c << 4 | c >> 28, _blend(from_a, a >> 8, b >> 4))
        a, b, c, d = a & kept | implied, b & kept | implied, c & kept | implied, d & kept | implied
    _put_pairs(target, 0, 0, a)
    _put_pairs(target, 0, LANES, b)
    _put_pairs(target, 1, 0, c)
    _put_pairs(target, 1, LANES, d)


@inline
def encode_twelve_bits(step: Pointer, target: Pointer) -> bool:
    """Packs the words of a plain bfloat16 step. False if it must be an escape."""
    a, b, c, d = _four_vectors(step)
    store_vector(target, _blend(_KEPT, a, d << 8))
    store_vector(target + LANES, _blend(_KEPT, b, d << 4))
    store_vector(target + 2 * LANES, _blend(_KEPT, c, d >> 4 | d << 28))
    strays = (a ^ _IMPLIED | b ^ _IMPLIED | c ^ _IMPLIED | d ^ _IMPLIED) & ~_KEPT
    return not any_lane(strays != 0) and target[0] != ESCAPE


@inline
def _blend(mask: Vector, chosen: Vector, other: Vector) -> Vector:
    return other ^ mask & (chosen ^ other)


@inline
def _four_vectors(step: Pointer) -> tuple[Vector, Vector, Vector, Vector]:
    a, b = load_words(step), load_words(step + LANES)
    return a, b, load_words(step + 2 * LANES), load_words(step + 3 * LANES)
