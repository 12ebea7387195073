"""Attention's softmax, one span of scores at a time.

Queries come scaled, so that a key's weight is 2 ** (score - level). The *level* only keeps the
weights within a float's range. So it is 0, which needs no pass over the scores, unless that fails:
then it is the span's largest score.

A query's *state* is its weighted sum of values, and then two vectors: the total of the weights, in
parts, and their level. States are folded into each other, and the last is divided by its total.
"""

import numpy as np

from gaudi_serve.kernels.cpu.draws import largest_of
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.vectors import (
    Vector,
    any_lane,
    at_least,
    floats,
    fma,
    lane_numbers,
    lane_sum,
    where,
)
from gaudi_serve.kernels.cpu.numbers import (
    exp2,
    exp2_for,
    load,
    soft_cap,
    store,
    store_and_add,
    store_some,
)
from gaudi_serve.kernels.cpu.panels import PANEL

_TOTAL, _LEVEL, STATE_EXTRA = 0, LANES, 2 * LANES  # places after the sum's `size` values
_NO_SCORE = -1e30  # finite, so that a span with no visible key folds in as nothing
_LEAST_TOTAL, _MOST_TOTAL = 2.0**-40, 2.0**64  # of a span's weights at level 0


@inline
def mask(scores: Pointer, length: int, softcap: float, start: int, end: int) -> None:
    """Caps the scores, and hides all but those from `start` to `end`, up to a whole panel."""
    if not (softcap or start > 0 or end < length or length % PANEL):
        return
    for at in range(0, length if softcap else 0, LANES):
        store(scores + at, soft_cap(load(scores + at), softcap))
    for at in range(0, min(start, length), LANES):
        store(scores + at, where(lane_numbers() < start - at, -np.inf, load(scores + at)))
    end = max(min(end, length), 0)
    for at in range(end - end % LANES, length + -length % PANEL, LANES):
        store(scores + at, where(lane_numbers() < end - at, load(scores + at), -np.inf))


@inline
def weigh(scores: Pointer, length: int, weights: Pointer, state: Pointer, size: int) -> None:
    """Writes the weights, and the state's total and level."""
    level = floats(0)
    total = _exponentiate(scores, length, level, weights)
    if any_lane(total > _MOST_TOTAL) or not any_lane(total > _LEAST_TOTAL):
        level = at_least(floats(largest_of(scores, length)), _NO_SCORE)
        total = _exponentiate(scores, length, level, weights)
    store(state + (size + _TOTAL), total)
    store(state + (size + _LEVEL), level)


@inline
def _exponentiate(scores: Pointer, length: int, level: Vector, weights: Pointer) -> Vector:
    total = floats(0)
    for at in range(0, length, PANEL):
        left = exp2_for(weights, load(scores + at) - level)
        right = exp2_for(weights, load(scores + (at + LANES)) - level)
        # The total is of the rounded weights, so that a dominant one's error cancels.
        total = store_and_add(weights + at, left, right, total)
    return total


@inline
def fold(state: Pointer, other: Pointer, size: int, fresh: bool) -> None:
    """Adds `other` to `state`, which holds nothing yet if it is `fresh`."""
    if fresh:
        for at in range(0, size + STATE_EXTRA, LANES):
            store(state + at, load(other + at))
        return
    ours, theirs = load(state + (size + _LEVEL)), load(other + (size + _LEVEL))
    keep = take = floats(1)
    if any_lane(ours != theirs):
        top = at_least(ours, theirs)
        keep, take = exp2(ours - top), exp2(theirs - top)
        store(state + (size + _LEVEL), top)
    for at in range(0, size + _LEVEL, LANES):
        store(state + at, fma(load(other + at), take, load(state + at) * keep))


@inline
def divide(state: Pointer, size: int, out: Pointer, width: int) -> None:
    """Writes the first `width` values of the query's result."""
    factor = 1 / lane_sum(load(state + (size + _TOTAL)))
    for at in range(0, width, LANES):
        store_some(out + at, load(state + at) * factor, width - at)
