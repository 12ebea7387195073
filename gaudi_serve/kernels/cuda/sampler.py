"""Draws as `kernels.sampling` defines, in one launch and with no sort. A program takes a row.

A token's gap is how far its logit lies under the largest, and each filter keeps the gaps under some
bound. Gaps are not negative, so their bits compare as they do, and bounds are kept as bits.

Top-p's bound is never searched for. The winner among more tokens also wins among those that stay,
if it is one of them. If it is not, then neither is any less likely token, and the rest draw again.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.portable.sampler import Sampler
from gaudi_serve.kernels.sampling import MIX_MULTIPLIERS, NO_TOKEN, TOKEN_STRIDE, SampleRows

_NO_TOKEN, _TOKEN_STRIDE = tl.constexpr(NO_TOKEN), tl.constexpr(TOKEN_STRIDE)
_FIRST_MIX, _SECOND_MIX = map(tl.constexpr, MIX_MULTIPLIERS)
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_INFINITE = tl.constexpr(0x7F800000)
_MAX_WIDTH = 8192


class FusedSampler(Sampler):
    def draw(
        self, logits: Tensor, is_finite: Tensor, forced: Tensor, rows: SampleRows, members: NDArray
    ) -> Tensor:
        fields = (rows.keys, rows.top_ks, rows.temperatures, rows.top_ps, rows.min_ps)
        settings = np.stack([field.view(np.int32)[members] for field in fields], 1)
        winners, size = torch.empty_like(forced), logits.shape[1]
        width = min(triton.next_power_of_2(size), _MAX_WIDTH)
        _draw[(len(logits),)](
            *(logits, is_finite, forced, self._backend.upload(settings), winners, size, width),
            num_warps=max(width // 256, 1),
        )
        return winners


@triton.jit
def _draw(
    logits: tl.tensor,
    is_finite: tl.tensor,
    forced: tl.tensor,
    settings: tl.tensor,
    winners: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row * size
    settings += row * 5
    key, top_k = tl.load(settings).to(tl.uint32, bitcast=True), tl.load(settings + 1)
    temperature, top_p = _as_float(tl.load(settings + 2)), _as_float(tl.load(settings + 3))
    min_p = _as_float(tl.load(settings + 4))

    largest = _largest(logits, size, width)
    is_sound = tl.load(is_finite + row)
    winner = tl.where(is_sound, tl.load(forced + row), _NO_TOKEN)
    if is_sound & (winner == _NO_TOKEN) & (tl.abs(largest) < float("inf")):
        if temperature < _TINY:
            winner = _first_largest(logits, largest, size, width)
        else:
            coldness = 1 / temperature
            bound = _as_bits(tl.log(min_p) * temperature) + 1
            if (top_k > 0) & (top_k < size):
                bound = tl.minimum(bound, _kth_gap(logits, largest, top_k, size, width) + 1)
            winner = _winner(logits, largest, coldness, bound, key, size, width)
            if top_p < 1:
                limit = top_p * _mass(logits, largest, coldness, bound, size, width)
                bound = _as_bits(largest - tl.load(logits + winner))
                while (bound > 0) & (_mass(logits, largest, coldness, bound, size, width) >= limit):
                    winner = _winner(logits, largest, coldness, bound, key, size, width)
                    bound = _as_bits(largest - tl.load(logits + winner))
    tl.store(winners + row, winner)


@triton.jit
def _largest(logits: tl.tensor, size: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    largest = tl.full([width], -float("inf"), tl.float32)
    for at in range(0, size, width):
        largest = tl.maximum(largest, _read(logits, at + tl.arange(0, width), size))
    return tl.max(largest)


@triton.jit
def _first_largest(
    logits: tl.tensor, largest: tl.tensor, size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    first = tl.full([width], size, tl.int32)
    for at in range(0, size, width):
        tokens = at + tl.arange(0, width)
        first = tl.minimum(first, tl.where(_read(logits, tokens, size) == largest, tokens, size))
    return tl.min(first)


@triton.jit
def _kth_gap(
    logits: tl.tensor, largest: tl.tensor, k: tl.tensor, size: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """By bisection. Each end moves on to a gap that occurs, so it ends within 31 rounds."""
    low, high = tl.full([], 0, tl.int32), tl.full([], _INFINITE, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        count, under = tl.zeros([width], tl.int32), tl.zeros([width], tl.int32)
        over = tl.full([width], _INFINITE, tl.int32)
        for at in range(0, size, width):
            gaps = _as_bits(largest - _read(logits, at + tl.arange(0, width), size))
            count += (gaps <= middle).to(tl.int32)
            under = tl.maximum(under, tl.where(gaps <= middle, gaps, 0))
            over = tl.minimum(over, tl.where(gaps > middle, gaps, _INFINITE))
        if tl.sum(count) >= k:
            high = tl.max(under)
        else:
            low = tl.min(over)
    return high


@triton.jit
def _mass(
    logits: tl.tensor,
    largest: tl.tensor,
    coldness: tl.tensor,
    bound: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """Of the tokens under the bound, in units of the likeliest one's."""
    mass = tl.zeros([width], tl.float32)
    for at in range(0, size, width):
        gaps = largest - _read(logits, at + tl.arange(0, width), size)
        mass += tl.where(_as_bits(gaps) < bound, tl.exp(-gaps * coldness), 0.0)
    return tl.sum(mass)


@triton.jit
def _winner(
    logits: tl.tensor,
    largest: tl.tensor,
    coldness: tl.tensor,
    bound: tl.tensor,
    key: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    best, winners = tl.full([width], -float("inf"), tl.float32), tl.zeros([width], tl.int32)
    for at in range(0, size, width):
        tokens = at + tl.arange(0, width)
        gaps = largest - _read(logits, tokens, size)
        scores = _noise(key, tokens) - gaps * coldness
        is_better = (_as_bits(gaps) < bound) & (scores > best)
        best, winners = tl.where(is_better, scores, best), tl.where(is_better, tokens, winners)
    return tl.min(tl.where(best == tl.max(best), winners, size))


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = key ^ (tokens.to(tl.uint32) * _TOKEN_STRIDE)
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX
    bits = (bits ^ (bits >> 13)) * _SECOND_MIX
    bits ^= bits >> 16
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _read(logits: tl.tensor, tokens: tl.tensor, size: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, tokens < size, -float("inf"))


@triton.jit
def _as_bits(gaps: tl.tensor) -> tl.tensor:
    return tl.abs(gaps).to(tl.int32, bitcast=True)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)
