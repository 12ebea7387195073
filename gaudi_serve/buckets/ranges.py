"""Ascending sizes along one dimension of a bucket."""

from math import ceil, log2


def exponential_range(low: int, step: int, high: int, limit: int) -> list[int]:
    """vllm-gaudi's: `limit` sizes at a constant ratio, rounded up to multiples of `step`."""
    if limit <= 1:
        return [high]
    first = step if low <= 1 else low
    # In this order of operations, so that a float on the edge of a step rounds as it does there.
    powers = (first * (high / first) ** (1 / (limit - 1) * i) for i in range(limit))
    sizes = {min(ceil(power / step) * step, high) for power in powers}
    return sorted(sizes | {low} if low <= 1 else sizes)


def linear_range(low: int, step: int, high: int) -> list[int]:
    """vllm-gaudi's: doubling from `low` up to `step`, and then the multiples of `step`."""
    ramp = {low << i for i in range(step.bit_length()) if low << i < step}
    return sorted(size for size in ramp.union(range(step, high + 1, step)) if low <= size <= high)


def ladder(low: int, high: int, per_octave: float, precision: int = 3, step: int = 1) -> list[int]:
    """Sizes at a constant ratio, rounded up to `precision` bits and to `step`."""
    num_rungs = round(log2(max(high / low, 1)) * per_octave)
    sizes = {high}
    for rung in range(1, num_rungs + 1):
        size = round(high * (low / high) ** (rung / num_rungs))
        unit = max(1 << size.bit_length() >> precision, step)
        sizes.add(min(ceil(size / unit) * unit, high))
    return sorted(sizes)
