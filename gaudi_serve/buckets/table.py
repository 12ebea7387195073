"""Finds the bucket for a forward pass."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Generic, TypeVar

from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket

Bucket = TypeVar("Bucket", PrefillBucket, DecodeBucket)


class BucketTable(Generic[Bucket]):
    """The buckets of one phase. A bucket's size is its tokens, which in decode are its rows."""

    def __init__(self, buckets: Sequence[Bucket], block_size: int) -> None:
        self._cheapest_first: list[Bucket] = sorted(
            buckets, key=lambda b: b[0] * (b[0] + b[1] * block_size + 8192)
        )
        self._sizes = sorted({size for size, _ in buckets})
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
        cell = bisect_left(self._sizes, size), bisect_left(self._blocks, num_blocks)
        if cell not in self._covers:
            self._covers[cell] = next(
                b for b in self._cheapest_first if b[0] >= size and b[1] >= num_blocks
            )
        return self._covers[cell]
