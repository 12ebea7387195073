"""Finds the cheapest bucket for a forward pass."""

from bisect import bisect_left
from collections.abc import Sequence
from math import inf

from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket

# A rough model of a pass, in units of one token's arithmetic. It follows from the sizes of
# Llama 3.1 8B and the data sheet of a Gaudi 2, and only serves to choose between near shapes.
WEIGHT_READ = 170
_CACHED_TOKENS_READ = 640
_ATTENTION_PAIRS = 8192


class BucketTable[Bucket: (PrefillBucket, DecodeBucket)]:
    """The buckets of one phase. A bucket's size is its tokens, which in decode are its rows."""

    def __init__(self, buckets: Sequence[Bucket], block_size: int) -> None:
        self._costs: dict[Bucket, float] = {bucket: _cost(bucket, block_size) for bucket in buckets}
        self._cheapest_first: list[Bucket] = sorted(buckets, key=self._costs.__getitem__)
        self.sizes = sorted({size for size, _ in buckets})
        self._blocks = sorted({blocks for _, blocks in buckets})
        self._max_sizes = [
            max(size for size, blocks in buckets if blocks >= least) for least in self._blocks
        ] + [0]
        self._covers: dict[tuple[int, int], Bucket] = {}

    def max_size(self, num_blocks: int) -> int:
        """The largest size that goes with so many blocks, or 0 if no bucket has them."""
        return self._max_sizes[bisect_left(self._blocks, num_blocks)]

    def cover(self, size: int, num_blocks: int) -> Bucket:
        """The cheapest bucket that holds a pass, whose size is at most `max_size`."""
        cell = bisect_left(self.sizes, size), bisect_left(self._blocks, num_blocks)
        if cell not in self._covers:
            self._covers[cell] = next(
                b for b in self._cheapest_first if b[0] >= size and b[1] >= num_blocks
            )
        return self._covers[cell]

    def cost(self, size: int, num_blocks: int) -> float:
        fits = size <= self.max_size(num_blocks)
        return self._costs[self.cover(size, num_blocks)] if fits else inf


def _cost(bucket: PrefillBucket | DecodeBucket, block_size: int) -> float:
    size, num_cached = bucket[0], bucket[1] * block_size
    num_pairs = size * (size + num_cached) if isinstance(bucket, PrefillBucket) else 0
    return WEIGHT_READ + size + num_cached / _CACHED_TOKENS_READ + num_pairs / _ATTENTION_PAIRS
