"""Picks a row's token from its logits, as `kernels.sampling` defines it, without a sort.

Every filter keeps the logits from some floor up. Min-p gives its floor directly, and top-k by
bisection. Top-p needs none: draw from all that is left, and add up the tokens likelier than the
winner. If they reach p, the winner and all below it are outside, so draw again above it. Since the
noise is fixed, that ends on the same token as filtering first, and nearly always in one round.

A row of logits is padded with -inf to whole vectors.
"""

import math

import numpy as np

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, pointer_to, stack
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    any_lane,
    at_least,
    bits_of,
    floats,
    fma,
    from_integers,
    lane_max,
    lane_numbers,
    lane_sum,
    store_vector,
    where,
)
from gaudi_serve.kernels.cpu.numbers import FLOAT32, LOG2_E, exp2, load
from gaudi_serve.kernels.sampling import MIX_MULTIPLIERS, TOKEN_STRIDE

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = MIX_MULTIPLIERS
_MAX_NOISE = 16.7  # -log(-log(1 - 2**-24))
_SUM_BLOCK = 64 * LANES  # sums are carried over into float64, or the long tail would be lost


@inline
def largest_of(logits: Pointer, size: int) -> float:
    largest = floats(-np.inf)
    for at in range(0, size, LANES):
        largest = at_least(largest, load(logits + at))
    return lane_max(largest)


@inline
def first_equal(logits: Pointer, value: float) -> int:
    at = 0
    while not any_lane(load(logits + at) == value):
        at += LANES
    while logits[at] != value:
        at += 1
    return at


@inline
def draw(
    logits: Pointer,
    size: int,
    largest: float,
    key: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> int:
    sharpness = np.float32(min(1 / temperature, 1e30))
    lowest = np.float32(largest + temperature * math.log(min_p)) if min_p > 0 else -np.inf
    if 0 < top_k < size:
        lowest = max(lowest, _kth_largest(logits, size, top_k))
    floor = lowest
    while True:
        winner = _noisiest(logits, size, largest, sharpness, floor, key)
        if top_p >= 1 or logits[winner] == largest:
            return winner
        likelier, total = masses(logits, size, largest, sharpness, logits[winner], lowest)
        if likelier < top_p * total:
            return winner
        floor = np.nextafter(logits[winner], np.float32(np.inf))


@inline
def _noisiest(
    logits: Pointer, size: int, largest: float, sharpness: float, floor: float, key: int
) -> int:
    """Takes logarithms only for the few tokens that a cheap bound cannot rule out."""
    winner, best = 0, np.float32(-_MAX_NOISE)
    uniforms, bounds = stack(FLOAT32, LANES), stack(FLOAT32, LANES)
    for at in range(0, size, LANES):
        logit = load(logits + at)
        scaled = where(logit >= floor, (logit - largest) * sharpness, -np.inf)
        if not any_lane(scaled > best - np.float32(_MAX_NOISE)):
            continue
        uniform = _uniform(key, lane_numbers() + at)
        # The noise is at most -log(1 - uniform), and a float's bits are nearly its logarithm.
        bound = scaled + fma(from_integers(bits_of(1.0 - uniform)), -(2.0**-23) / LOG2_E, 88.04)
        if not any_lane(bound > best):
            continue
        store_vector(uniforms, uniform)
        store_vector(bounds, bound)
        for lane in range(LANES):
            if bounds[lane] > best:
                noise = -math.log(-math.log(uniforms[lane]))
                score = (logits[at + lane] - largest) * sharpness + noise
                if score > best:
                    winner, best = at + lane, score
    return winner


@inline
def _uniform(key: int, tokens: Vector) -> Vector:
    bits = tokens * TOKEN_STRIDE ^ key
    bits = (bits ^ bits >> 16) * _FIRST_MULTIPLIER
    bits = (bits ^ bits >> 13) * _SECOND_MULTIPLIER
    return fma(from_integers((bits ^ bits >> 16) >> 9), 2.0**-23, 2.0**-24)


@inline
def masses(
    logits: Pointer, size: int, largest: float, sharpness: float, level: float, floor: float
) -> tuple[float, float]:
    """The odds, relative to the likeliest, of all tokens above `level` and all from `floor` up."""
    above, total = 0.0, 0.0
    for start in range(0, size, _SUM_BLOCK):
        block_above, block_total = floats(0), floats(0)
        for at in range(start, min(start + _SUM_BLOCK, size), LANES):
            logit = load(logits + at)
            odds = exp2((logit - largest) * (sharpness * LOG2_E))
            block_above += where(logit > level, odds, 0.0)
            block_total += where(logit >= floor, odds, 0.0)
        above, total = above + lane_sum(block_above), total + lane_sum(block_total)
    return above, total


@inline
def _kth_largest(logits: Pointer, size: int, k: int) -> float:
    """Or any floor that keeps the same tokens. Bisects over the floats, numbered in order."""
    low, high = -0x7F800000, 0x7F800000
    while high - low > 1:
        middle = (low + high) >> 1
        level, counts = _numbered_float(middle), floats(0)
        for at in range(0, size, LANES):
            counts += where(load(logits + at) >= level, 1.0, 0.0)
        if lane_sum(counts) == k:
            return level
        low, high = (middle, high) if lane_sum(counts) > k else (low, middle)
    return _numbered_float(low)


@inline
def _numbered_float(number: int) -> float:
    bits = stack(np.uint32, 1)
    bits[0] = number if number >= 0 else 0x80000000 - number
    return pointer_to(FLOAT32, bits)[0]


@inline
def find_likeliest(logits: Pointer, size: int, count: int, tokens: Pointer, top: Pointer) -> None:
    """An insertion sort of the few logits that beat the list so far."""
    for rank in range(count):
        tokens[rank], top[rank] = 0, -np.inf
    for at in range(0, size, LANES):
        if not any_lane(load(logits + at) > top[count - 1]):
            continue
        for token in range(at, at + LANES):
            rank = count
            while rank > 0 and logits[token] > top[rank - 1]:
                rank -= 1
                if rank + 1 < count:
                    tokens[rank + 1], top[rank + 1] = tokens[rank], top[rank]
                tokens[rank], top[rank] = token, logits[token]
