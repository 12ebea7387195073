"""The padded shapes of forward passes. A worker warms each one up, and is sent no other."""

from typing import NamedTuple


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


class ShapeLimits(NamedTuple):
    """The sizes that bound every shape that a scheduler can plan for one worker."""

    block_size: int
    num_blocks: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
