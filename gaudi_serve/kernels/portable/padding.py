"""Pads a batch to a bucket's shape, on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, Shape

# The cache starts with a block that absorbs the writes of padding, so block b is stored at b + 1.
PADDING_BLOCK = 0
NO_SEGMENT = -1

Upload = Callable[[NDArray], Tensor]


class Tokens(NamedTuple):
    """Each is int32 [tokens]."""

    ids: Tensor
    positions: Tensor
    rotary_rows: Tensor
    adapters: Tensor
    segments: Tensor  # the sequence that the token belongs to
    slots: Tensor  # the row of the cache that takes its key and value


class Blocks(NamedTuple):
    """The blocks that the batch reads, one sequence after another. Each is int32 [blocks]."""

    ids: Tensor
    segments: Tensor
    starts: Tensor  # the position of the block's first token
    ends: Tensor  # the position from which its sequence has nothing to read


class PaddedBatch(NamedTuple):
    """Holds no Python value that varies within a bucket: each would need a graph of its own."""

    tokens: Tokens
    blocks: Blocks
    is_decode: bool


def pad_batch(batch: Batch, shape: Shape, block_size: int, upload: Upload) -> PaddedBatch:
    def padded(values: NDArray, size: int, filler: int) -> Tensor:
        if len(values) > size:
            raise ValueError(f"the batch does not fit {shape}")
        result = np.full(size, filler, np.int32)
        result[: len(values)] = values
        return upload(result)

    is_decode = shape.phase == "decode"
    tokens = _token_columns(batch, block_size)
    blocks = _block_columns(batch, block_size, is_decode)
    return PaddedBatch(
        Tokens(*(padded(values, shape.num_tokens, filler) for values, filler in tokens)),
        Blocks(*(padded(values, shape.num_blocks, filler) for values, filler in blocks)),
        is_decode,
    )


def _token_columns(batch: Batch, block_size: int) -> list[tuple[NDArray, int]]:
    """The fields of `Tokens`, each with the value that pads it."""
    segments = np.repeat(np.arange(len(batch.starts) - 1), np.diff(batch.starts))
    columns, offsets = np.divmod(batch.positions, block_size)
    slots = (batch.block_tables[segments, columns] + 1) * block_size + offsets
    return [
        (batch.token_ids, 0),
        (batch.positions, 0),
        (batch.rotary_rows, 0),
        (batch.adapters, NO_ADAPTER),
        (segments, NO_SEGMENT),
        (slots, PADDING_BLOCK * block_size),
    ]


def _block_columns(batch: Batch, block_size: int, is_decode: bool) -> list[tuple[NDArray, int]]:
    """The fields of `Blocks`. Decode reads its new token from the cache; prefill only context."""
    lengths = batch.positions[batch.starts[:-1]] + is_decode
    block_starts = np.arange(batch.block_tables.shape[1]) * block_size
    segments, columns = np.nonzero(block_starts < lengths[:, None])
    return [
        (batch.block_tables[segments, columns] + 1, PADDING_BLOCK),
        (segments, NO_SEGMENT),
        (columns * block_size, 0),
        (lengths[segments], 0),
    ]
