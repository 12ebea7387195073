"""The number formats, and elementary functions on vectors.

Numba knows neither bfloat16 nor FP8, so their bits travel as unsigned integers.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, holds, stack
from gaudi_serve.kernels.cpu.native.target import HAS_AVX512, HAS_BFLOAT16, LANES
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    at_least,
    at_most,
    bits_of,
    dot_pairs,
    floats,
    floor,
    fma,
    fraction_natively,
    from_bits,
    lane_numbers,
    load_floats,
    load_halves,
    round_natively,
    round_two_natively,
    scale_natively,
    store_bytes,
    store_halves,
    store_vector,
    where,
)

FLOAT32, BFLOAT16, INT8, FP8 = np.float32, np.uint16, np.int8, np.uint8
FORMATS: dict[torch.dtype, type] = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.int8: INT8,
    torch.float8_e4m3fn: FP8,
}
LOG2_E = math.log2(math.e)
_FP8_MAX = 448.0
_TWO_ONES = 0x3F803F80


def as_array(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory, if it is contiguous."""
    raw = tensor.detach().contiguous().view(torch.uint8)
    return raw.numpy().view(FORMATS[tensor.dtype])


@inline
def load(source: Pointer) -> Vector:
    """`LANES` float32s or bfloat16s, as floats."""
    if holds(source, BFLOAT16):
        return from_bits(load_halves(source) << 16)
    return load_floats(source)


@inline
def store(target: Pointer, x: Vector) -> None:
    if holds(target, BFLOAT16):
        store_halves(target, encode(target, x))
    elif holds(target, FP8):
        store_bytes(target, encode(target, x))
    else:
        store_vector(target, x)


@inline
def store_some(target: Pointer, x: Vector, count: int) -> None:
    """At most `count` values."""
    if count >= LANES:
        store(target, x)
        return
    values = stack(target, LANES)
    store(values, x)
    for at in range(count):
        target[at] = values[at]


@inline
def _store_and_add(target: Pointer, left: Vector, right: Vector, total: Vector) -> Vector:
    store(target, left)
    store(target + LANES, right)
    return total + (load(target) + load(target + LANES))


@inline
def _store_and_add_natively(target: Pointer, left: Vector, right: Vector, total: Vector) -> Vector:
    if not holds(target, BFLOAT16):
        return _store_and_add(target, left, right, total)
    pairs = round_two_natively(left, right)
    store_vector(target, pairs)
    return dot_pairs(pairs, _TWO_ONES, total)


# Stores two vectors in a row, and adds the values, as rounded, to any lanes of a total.
store_and_add = _store_and_add_natively if HAS_BFLOAT16 else _store_and_add


@inline
def encode(kind: Pointer, x: Vector) -> Vector:
    """Rounds to the pointer's format, and gives the bits at the low end of each word."""
    if holds(kind, BFLOAT16):
        return _to_bfloat16(x)
    return _to_fp8(x) if holds(kind, FP8) else bits_of(x)


@inline
def _round_in_software(x: Vector) -> Vector:
    bits = bits_of(where(x == x, x, math.nan))
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


_to_bfloat16 = round_natively if HAS_BFLOAT16 else _round_in_software


@inline
def _to_fp8(x: Vector) -> Vector:
    """Rounds to even, and saturates. What is not finite becomes NaN."""
    size = at_most(magnitude(x), _FP8_MAX)
    normal = (bits_of(size) + 0x7FFFF + (bits_of(size) >> 20 & 1) >> 20) - (120 << 3)
    subnormal = bits_of(size + 2.0**14) & 0xF  # the sum's last place is 2**-9
    code = where(size < 2.0**-6, from_bits(subnormal), from_bits(normal))
    return bits_of(where(magnitude(x) < math.inf, code, from_bits(0x7F))) | bits_of(x) >> 24 & 0x80


@inline
def from_fp8(top_bytes: Vector) -> Vector:
    """The FP8 number in the top byte of each word."""
    normal = from_bits((top_bytes >> 4 & 0x07F00000) + (120 << 23))
    size = at_most(normal, fma(normal, 2.0, -(2.0**-6)))  # the second is smaller for subnormals
    return from_bits(bits_of(where(size > _FP8_MAX, math.nan, size)) | top_bytes & 0x80000000)


@inline
def first_lanes(x: Vector, count: int) -> Vector:
    """Zeros replace the others."""
    return where(lane_numbers() < count, x, 0.0)


@inline
def magnitude(x: Vector) -> Vector:
    return from_bits(bits_of(x) & 0x7FFFFFFF)


@inline
def _scale_natively(power: Vector, x: Vector) -> Vector:
    return where(x < -126.0, 0.0, scale_natively(power, x))  # subnormals are slow on Intel's cores


@inline
def _clamp(x: Vector) -> Vector:
    return at_most(at_least(x, -127.0), 128.0)


@inline
def _fraction_in_software(x: Vector) -> Vector:
    return _clamp(x) - floor(_clamp(x))


@inline
def _scale_in_software(power: Vector, x: Vector) -> Vector:
    shifted = floor(_clamp(x)) + (1.5 * 2**23 + 127)  # leaves the biased exponent in the low bits
    return power * from_bits(bits_of(shifted) << 23)


_fraction = fraction_natively if HAS_AVX512 else _fraction_in_software
_scale = _scale_natively if HAS_AVX512 else _scale_in_software


@inline
def exp2(x: Vector) -> Vector:
    """2**x, to two parts in 10**7. It is 0 below -126 and infinite from 128, and keeps a NaN."""
    fraction = _fraction(x)
    power = fma(fraction, 0.001867129816673696, 0.009017030708491802)
    power = fma(power, fraction, 0.05579991266131401)
    power = fma(power, fraction, 0.24016444385051727)
    power = fma(power, fraction, 0.6931512951850891)
    return _scale(fma(power, fraction, 1.0), x)


@inline
def exp2_for(target: Pointer, x: Vector) -> Vector:
    """`exp2`, with fewer terms if the result is to be rounded to bfloat16.

    Its error is then 0.00009 at most, beside the rounding's 0.004.
    """
    if not holds(target, BFLOAT16):
        return exp2(x)
    fraction = _fraction(x)
    power = fma(fma(fraction, 0.077067042, 0.227644990), fraction, 0.695116786)
    return _scale(fma(power, fraction, 1.0), x)


@inline
def sigmoid(x: Vector) -> Vector:
    return floats(1.0) / (exp2(x * -LOG2_E) + 1.0)


@inline
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)
