"""Picks the buckets that waste least on given traffic."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.buckets.cover import complete
from gaudi_serve.buckets.ranges import ladder
from gaudi_serve.buckets.shapes import Buckets, DecodeBucket, PrefillBucket, ShapeLimits
from gaudi_serve.buckets.strategies import balanced

Shape = PrefillBucket | DecodeBucket
Floats = NDArray[np.float32]

_WEIGHTS = (1.0, 0.35, 0.2)  # of one percent more token rows, decode blocks, and query-key pairs
_UNSEEN_WEIGHT = 0.006  # of all shapes that the trace does not have, together
_DRIFTS = (0.8, 0.9, 1.0, 1.1, 1.25)  # tomorrow's contexts are not quite today's
_MAX_SHAPES = 4000  # the commonest; time and memory grow with their square
_MAX_ROUNDS = 4


def fine_grid(limits: ShapeLimits) -> Buckets:
    """So many buckets that a replay on them counts the shapes that the traffic really has."""
    tokens = ladder(8, limits.max_num_batched_tokens, 16, precision=6, step=4)
    contexts = [0, *ladder(1, limits.max_request_blocks, 4)]
    rows = ladder(1, limits.max_rows, 32, precision=5)
    decode = [(size, count) for size, count in product(rows, _fine_blocks(limits)) if size <= count]
    return complete(Buckets.of(product(tokens, contexts), decode), limits)


def fit_buckets(
    prefills: Counter[PrefillBucket],
    decodes: Counter[DecodeBucket],
    limits: ShapeLimits,
    max_graphs: int,
) -> Buckets:
    """`prefills` and `decodes` count the passes of a replay on `fine_grid`."""
    demand: list[tuple[Shape, float]] = [*prefills.items(), *_drift(decodes, limits).items()]
    demand = sorted(demand, key=lambda item: -item[1])[:_MAX_SHAPES]
    required, general = complete(Buckets((), ()), limits), balanced(limits)
    unseen: list[Shape] = [*required.prefill, *required.decode, *general.prefill, *general.decode]
    shapes: list[Shape] = [*unseen, *(shape for shape, _ in demand)]

    totals = np.array([0] * len(unseen) + [total for _, total in demand], np.float32)
    sizes, work = _measure(shapes, limits.block_size)
    prices = work @ (np.array(_WEIGHTS, np.float32) / np.maximum(totals @ work, 1))
    totals[: len(unseen)] = _UNSEEN_WEIGHT / len(unseen) / prices[: len(unseen)]
    # costs[i, j] is what all passes of shape j cost if shape i is their bucket.
    covers = (sizes[:, None] >= sizes).all(axis=2)
    costs = np.where(covers, np.outer(prices, totals), np.float32(np.inf))

    chosen = [shapes[i] for i in _choose(costs, required.num_graphs, max_graphs)]
    return Buckets.of(
        (bucket for bucket in chosen if isinstance(bucket, PrefillBucket)),
        (bucket for bucket in chosen if isinstance(bucket, DecodeBucket)),
    )


def _fine_blocks(limits: ShapeLimits) -> list[int]:
    return ladder(1, limits.max_decode_blocks(limits.max_rows), 12, precision=6)


def _drift(decodes: Counter[DecodeBucket], limits: ShapeLimits) -> dict[DecodeBucket, float]:
    grid = _fine_blocks(limits)
    drifted: dict[DecodeBucket, float] = {}
    for ((rows, blocks), total), drift in product(decodes.items(), _DRIFTS):
        nearest = min(grid, key=lambda count: abs(count - blocks * drift))
        shape = DecodeBucket(rows, min(max(nearest, rows), limits.max_decode_blocks(rows)))
        drifted[shape] = drifted.get(shape, 0) + total / len(_DRIFTS)
    return drifted


def _measure(shapes: Sequence[Shape], block_size: int) -> tuple[Floats, Floats]:
    """Each shape's sizes, with 0 for those of the other phase, and its three kinds of work."""
    sizes, work = [], []
    for shape in shapes:
        size, blocks = shape
        if isinstance(shape, PrefillBucket):
            sizes.append((size, blocks, 0, 0))
            work.append((size, 0, size * (size + blocks * block_size)))
        else:
            sizes.append((0, 0, size, blocks))
            work.append((size, blocks, 0))
    return np.array(sizes, np.float32), np.array(work, np.float32)


def _choose(costs: Floats, num_fixed: int, num_wanted: int) -> list[int]:
    """Add the row that saves most until there are enough, then swap rows while that saves more."""

    def best_beside(rows: list[int]) -> int:
        return int(np.minimum(costs, costs[rows].min(axis=0)).sum(axis=1).argmin())

    chosen = list(range(num_fixed))
    while len(chosen) < num_wanted and (row := best_beside(chosen)) not in chosen:
        chosen.append(row)
    for _ in range(_MAX_ROUNDS):
        before = chosen[:]
        for place in range(num_fixed, len(chosen)):
            chosen[place] = best_beside(chosen[:place] + chosen[place + 1 :])
        if chosen == before:
            break
    return chosen
