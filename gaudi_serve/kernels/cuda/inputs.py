"""A batch in the buffer that every graph reads, which one copy fills.

The buffer holds the columns of `Tokens`, then the tiles, then the sequences' block tables.
A tile is a few consecutive tokens of one sequence, which attend together.
"""

from itertools import chain, pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaudi_serve.kernels.cuda.tiling import Tiling
from gaudi_serve.kernels.interface import Batch, DeviceOptions
from gaudi_serve.kernels.portable.padding import Tokens, token_columns

_ALIGNMENT = 4  # int32s; Triton would compile a kernel again for a pointer that is less aligned


class Inputs(NamedTuple):
    tokens: Tokens
    tiles: Tensor  # [tiles, 4]: first token, tokens (0 in padding), first position, table's start
    block_ids: Tensor
    tiling: Tiling


class Layout:
    """Where the batches of one padded size lie in the buffer."""

    def __init__(self, options: DeviceOptions, num_tokens: int, tiling: Tiling) -> None:
        self._num_tokens, self._tiling, self._block_size = num_tokens, tiling, options.block_size
        # Only a sequence's last tile can be partly filled.
        num_tiles = min(num_tokens, num_tokens // tiling.num_tokens + options.max_num_seqs)
        self._tiles_start = len(Tokens._fields) * -(-num_tokens // _ALIGNMENT) * _ALIGNMENT
        self._tables_start = self._tiles_start + 4 * num_tiles
        num_blocks = options.max_num_seqs * -(-options.max_model_len // options.block_size)
        self.size = self._tables_start + num_blocks

    def view(self, buffer: Tensor) -> Inputs:
        columns, tiles, block_ids = buffer.tensor_split([self._tiles_start, self._tables_start])
        tokens = Tokens(*columns.view(len(Tokens._fields), -1)[:, : self._num_tokens])
        return Inputs(tokens, tiles.view(-1, 4), block_ids, self._tiling)

    def fill(self, buffer: Tensor, batch: Batch) -> None:
        values = np.zeros(self._tables_start + batch.block_tables.size, np.int32)
        columns = values[: self._tiles_start].reshape(len(Tokens._fields), -1)
        for column, (given, filler) in zip(
            columns, token_columns(batch, self._block_size), strict=True
        ):
            column[: len(given)], column[len(given) :] = given, filler
        tiles = self._tiles(batch)
        values[self._tiles_start : self._tables_start][: len(tiles)] = tiles
        values[self._tables_start :] = batch.block_tables.ravel()
        buffer[: len(values)].copy_(torch.from_numpy(values), non_blocking=True)

    def _tiles(self, batch: Batch) -> list[int]:
        """Those that see the most keys come first, so that the last to start end soon."""
        starts, positions = batch.starts.tolist(), batch.positions.tolist()
        most, table_size = self._tiling.num_tokens, batch.block_tables.shape[1]
        tiles = [
            (first, min(most, end - first), positions[first], sequence * table_size)
            for sequence, (start, end) in enumerate(pairwise(starts))
            for first in range(start, end, most)
        ]
        tiles.sort(key=itemgetter(2), reverse=True)
        return list(chain.from_iterable(tiles))
