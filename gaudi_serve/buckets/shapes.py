"""The padded shapes of forward passes. A worker warms each one up, and is sent no other."""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

_FULL_CHUNK_CONTEXT = 16384  # tokens


class PrefillBucket(NamedTuple):
    """Chunks of any number of prompts, merged into one row."""

    num_tokens: int
    num_context_blocks: int  # summed over the chunks: each has ceil(start / block_size)


class DecodeBucket(NamedTuple):
    """One new token for each of many requests."""

    num_rows: int
    num_blocks: int  # summed over the rows, so a shared block counts once for each


class Buckets(NamedTuple):
    prefill: tuple[PrefillBucket, ...]
    decode: tuple[DecodeBucket, ...]

    @classmethod
    def of(cls, prefill: Iterable[tuple[int, int]], decode: Iterable[tuple[int, int]]) -> "Buckets":
        return cls(
            tuple(sorted({PrefillBucket(*pair) for pair in prefill})),
            tuple(sorted({DecodeBucket(*pair) for pair in decode})),
        )

    @property
    def num_graphs(self) -> int:
        return len(self.prefill) + len(self.decode)


class ShapeLimits(NamedTuple):
    """The sizes that bound every shape that a scheduler can plan for one worker."""

    block_size: int
    num_blocks: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def max_rows(self) -> int:
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    @property
    def max_request_blocks(self) -> int:
        return -(-self.max_model_len // self.block_size)

    def max_decode_blocks(self, num_rows: int) -> int:
        """Rows that share a prefix can refer to more, and then take turns."""
        return min(num_rows * self.max_request_blocks, self.num_blocks)

    def max_prefill_tokens(self, num_context_blocks: int) -> int:
        """Chunks shrink as their context grows, which bounds the memory of attention."""
        fraction = _FULL_CHUNK_CONTEXT / max(num_context_blocks * self.block_size, 1)
        return min(ceil(self.max_num_batched_tokens * fraction), self.max_num_batched_tokens)
