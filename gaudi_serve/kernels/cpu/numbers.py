"""The number formats, and elementary functions on vectors.

Numba knows neither bfloat16 nor FP8, so their bits travel as unsigned integers.
"""

import math

import numpy as np
import torch
from torch import Tensor

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, holds
from gaudi_serve.kernels.cpu.native.target import HAS_BFLOAT16
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    at_least,
    at_most,
    bits_of,
    floats,
    fma,
    from_bits,
    lane_numbers,
    load_floats,
    load_halves,
    round_natively,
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
def exp2(x: Vector) -> Vector:
    """2**x for x up to 127, to two parts in 10**7. It is 0 from -127 down, and keeps a NaN."""
    x = at_least(x, -127.0)
    shifted = x + (1.5 * 2**23 + 127)  # rounds, and leaves the biased exponent in the low bits
    fraction = x - (shifted - (1.5 * 2**23 + 127))
    power = fma(fraction, 0.001326472731307149, 0.009671512991189957)
    power = fma(power, fraction, 0.05550733581185341)
    power = fma(power, fraction, 0.24022242426872253)
    power = fma(power, fraction, 0.6931470036506653)
    return fma(power, fraction, 1.0) * from_bits(bits_of(shifted) << 23)


@inline
def sigmoid(x: Vector) -> Vector:
    return floats(1.0) / (exp2(at_most(x * -LOG2_E, 126.0)) + 1.0)


@inline
def soft_cap(x: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)
