"""How the attention of a pass is cut into programs."""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from gaudi_serve.kernels.interface import AttentionSpec, DeviceOptions

MAX_SPLITS = 32
NO_ATTENTION = AttentionSpec(1, 1, 1, 1.0, None)
_LEAST_SIDE = 16  # of a matrix product in Triton
_STEP_BYTES = 16384  # of keys; with the values, and prefetched, they fit any GPU's shared memory
_WIDE_ROWS = 64
_PROGRAMS_PER_MULTIPROCESSOR = {False: 8, True: 2}


class Tiling(NamedTuple):
    num_tokens: int  # in a full tile
    num_rows: int  # a row is a token's query head; those of a tile share their key head
    num_keys: int  # in one step of a program
    num_splits: int  # programs that share a tile's keys, where the tiles would not fill the GPU
    num_warps: int = 4
    num_stages: int = 2


def padded_head_size(spec: AttentionSpec) -> int:
    return max(next_power_of_2(spec.head_size), _LEAST_SIDE)


def choose_tiling(
    spec: AttentionSpec, options: DeviceOptions, num_tokens: int, num_multiprocessors: int
) -> Tiling:
    """A pass that may be all decodes gets narrow tiles. So does float32, for lack of registers."""
    is_wide = num_tokens > options.max_num_seqs and options.dtype != torch.float32
    group = spec.num_heads // spec.num_kv_heads
    num_rows = max(_WIDE_ROWS if is_wide else _LEAST_SIDE, next_power_of_2(group))
    num_keys = _STEP_BYTES // (padded_head_size(spec) * options.dtype.itemsize)
    num_tiles = cdiv(num_tokens, num_rows // group) if is_wide else num_tokens
    num_programs = _PROGRAMS_PER_MULTIPROCESSOR[is_wide] * num_multiprocessors
    return Tiling(
        num_tokens=num_rows // group,
        num_rows=num_rows,
        num_keys=min(max(num_keys, _LEAST_SIDE), 64),
        num_splits=min(max(num_programs // (num_tiles * spec.num_kv_heads), 1), MAX_SPLITS),
    )
