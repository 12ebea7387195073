"""Sets of buckets that follow from a worker's limits alone."""

from itertools import product
from math import ceil, log2, sqrt

from gaudi_serve.buckets.cover import complete
from gaudi_serve.buckets.ranges import exponential_range, ladder, linear_range
from gaudi_serve.buckets.shapes import Buckets, ShapeLimits

DEFAULT_MAX_GRAPHS = 130  # what vllm-gaudi warms up for 128 requests of 8192 tokens
_LONG_CONTEXT = 8192  # from here on, vllm-gaudi chooses its top context differently


def balanced(limits: ShapeLimits, max_graphs: int | None = None) -> Buckets:
    """The densest set of its kind within `max_graphs`, or else the least that is complete."""
    # Small limits need fewer graphs than the default allows, unless more were asked for.
    density = 1.0 if max_graphs is None else max(1.0, sqrt(max_graphs / 32))
    while density > 0.05:
        buckets = complete(_balanced_grid(limits, density), limits)
        if buckets.num_graphs <= (max_graphs or DEFAULT_MAX_GRAPHS):
            return buckets
        density *= 0.98
    return complete(Buckets((), ()), limits)


def _balanced_grid(limits: ShapeLimits, density: float) -> Buckets:
    """Sizes are close together where padding is a large part of a step, and far apart elsewhere."""
    full, top_context = limits.max_num_batched_tokens, limits.max_request_blocks
    # Most prompts are read whole, and have no context. Long ones are cut to fill a bucket.
    prefill = [
        (tokens, 0)
        for low, high, per_octave in ((32, 512, 5.5), (512, full, 3))
        for tokens in ladder(low, min(high, full), per_octave * density, precision=5, step=8)
    ]
    # A long prompt fills whole chunks, so only its context varies, until the last one.
    contexts = [1, *ladder(4, top_context, density), *ladder(16, top_context, 2 * density)]
    prefill += [(full, context) for context in contexts]
    prefill += product(ladder(128, full, 0.75 * density), ladder(4, top_context, density / 2))

    few = min(16, limits.max_rows)
    sizes = sorted({1, *ladder(4, few, density), *ladder(few, limits.max_rows, 2 * density)})
    decode = [
        (rows, blocks)
        for index, rows in enumerate(sizes)
        for blocks in _decode_blocks(limits, rows, density, stagger=index % 2)
    ]
    return Buckets.of(prefill, decode)


def _decode_blocks(limits: ShapeLimits, rows: int, density: float, stagger: int) -> list[int]:
    low, top = max(3 * rows // 2, 16), limits.max_decode_blocks(rows)
    if rows == limits.max_rows < 16:
        return ladder(low, top, 2 * density, precision=6)
    # A few spare rows cost next to nothing, so the small sizes divide one ladder among them.
    if rows == 1:
        return [low]
    if rows < 8:
        return ladder(low, min(84, top), 2.5 * density, precision=6)
    if rows < 16:
        return [low, *ladder(64, min(256, top), 2 * density, precision=6)]
    # With long contexts, spare rows cost less than spare blocks. So neighbouring sizes take
    # alternate rungs of one ladder, and a pass borrows the larger size's when that fits better.
    middle = min(10 * rows, top)
    rungs = ladder(16, limits.max_decode_blocks(limits.max_rows), 3 * density, precision=6)
    return [
        *ladder(low, middle, 2.5 * density, precision=6),
        *(blocks for blocks in rungs[stagger::2] if 1.15 * middle < blocks <= top),
    ]


def exponential(limits: ShapeLimits) -> Buckets:
    """vllm-gaudi's default."""
    size, _, length, num_seqs, num_tokens = limits
    is_long = length >= _LONG_CONTEXT
    top_context = max(1, (length - (num_tokens if is_long else size)) // size)
    contexts = exponential_range(0, 1, top_context, max(2, _bits(top_context) + 1))
    prefill = [
        (tokens, max(length - tokens, 0) // size if is_long and context == top_context else context)
        for tokens in exponential_range(size, size, num_tokens, _bits(num_tokens))
        for context in contexts
    ]
    top_blocks = min(num_seqs * limits.max_request_blocks, 3 * limits.num_blocks)
    rows = exponential_range(1, 2, num_seqs, _bits(num_seqs) + 1)
    blocks = exponential_range(1, num_seqs, top_blocks, _bits(top_blocks) + 1)
    return Buckets.of(prefill, _decode_grid(rows, blocks))


def linear(limits: ShapeLimits) -> Buckets:
    """vllm-gaudi's older strategy: little padding, for very many graphs."""
    size, _, length, num_seqs, num_tokens = limits
    contexts = linear_range(0, 1, max(length // size - 1, 0))
    blocks = linear_range(1, size, max(length * num_seqs // size, size))
    return Buckets.of(
        product(linear_range(size, size, num_tokens), contexts),
        _decode_grid(linear_range(1, 32, num_seqs), blocks),
    )


def _decode_grid(rows: list[int], blocks: list[int]) -> list[tuple[int, int]]:
    return [(size, count) for size, count in product(rows, blocks) if size <= count]


def _bits(number: int) -> int:
    return ceil(log2(number))
