"""One layer's KV cache, and the kernel that norms and rotates new tokens and writes them there.

For each block and KV head, the keys and then the values lie in the layout of panels, so that
attention is two ordinary products. The keys' columns are the block's tokens, and their depth is
the head. For the values it is the other way round.
"""

from dataclasses import dataclass

import numpy as np

from gaudi_serve.kernels.cpu.buffers import Buffer, row_of
from gaudi_serve.kernels.cpu.inputs import BLOCK, FIRST_TOKEN, NUM_TOKENS, WRITE_FIELDS, Inputs
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, item_bytes, pointer_to, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.cpu.native.vectors import fma, lane_numbers, where
from gaudi_serve.kernels.cpu.numbers import FLOAT32, load, store
from gaudi_serve.kernels.cpu.panels import place
from gaudi_serve.kernels.cpu.rowwise import Norm, normalize

MAX_HEAD_SIZE = 512
_HEAD_ROOM = MAX_HEAD_SIZE + LANES


@dataclass(frozen=True, eq=False)
class Heads(Struct):
    num_kv_heads: int
    group: int  # query heads for each KV head
    size: int
    stride: int  # in the buffers of queries and of results: `size`, in whole panels


@dataclass(frozen=True, eq=False)
class Cache(Struct):
    data: Pointer  # [blocks, KV heads, keys_size + values_size]
    keys_size: int
    values_size: int


@inline
def keys_of(cache: Cache, heads: Heads, block: int, kv_head: int) -> Pointer:
    index = block * heads.num_kv_heads + kv_head
    return cache.data + index * (cache.keys_size + cache.values_size)


@dataclass(frozen=True, eq=False)
class Writing(Struct):
    inputs: Inputs
    heads: Heads
    qkv: Buffer
    query_norm: Norm
    key_norm: Norm
    cos: Buffer  # [rotary rows, pairs]
    sin: Buffer
    queries: Buffer
    cache: Cache


def write(job: Writing, task: int, _thread: Thread) -> int:
    """A task is one KV head of the new tokens of one block."""
    inputs, heads = job.inputs, job.heads
    kv_head, index = divmod(task, inputs.num_writes[0])
    entry = inputs.writes + index * WRITE_FIELDS
    keys = keys_of(job.cache, heads, entry[BLOCK], kv_head)
    values = keys + job.cache.keys_size
    first_key = heads.num_kv_heads * heads.group
    head, rounded = stack(FLOAT32, _HEAD_ROOM), stack(keys, _HEAD_ROOM)
    for token in range(entry[FIRST_TOKEN], entry[FIRST_TOKEN] + entry[NUM_TOKENS]):
        row = inputs.token_rows[token]
        qkv, offset = row_of(job.qkv, row), inputs.positions[row] % inputs.block_size
        for query in range(kv_head * heads.group, (kv_head + 1) * heads.group):
            _prepare(job, job.query_norm, qkv + query * heads.size, row, head)
            _round(head, heads.size, row_of(job.queries, row) + query * heads.stride)

        _prepare(job, job.key_norm, qkv + (first_key + kv_head) * heads.size, row, head)
        _round(head, heads.size, rounded)
        key_words, column = pointer_to(np.int32, rounded), pointer_to(np.int32, keys) + offset
        for word in range((heads.size * item_bytes(keys) + 3) // 4):
            column[word * inputs.block_size] = key_words[word]

        # Products read values in whole steps. Old ones get the weight 0, but might be NaN.
        for at in range(job.cache.values_size if offset == 0 else 0):
            values[at] = 0
        _round(qkv + (first_key + heads.num_kv_heads + kv_head) * heads.size, heads.size, rounded)
        for feature in range(heads.size):
            place(values, heads.size, offset, feature)[0] = rounded[feature]
    return 0


@inline
def _prepare(job: Writing, norm: Norm, source: Pointer, row: int, head: Pointer) -> None:
    normalize(norm, source, job.heads.size, head)
    pairs, table_row = job.cos.width, job.inputs.rotary_rows[row]
    for at in range(0, pairs, LANES):
        cos, sin = load(row_of(job.cos, table_row) + at), load(row_of(job.sin, table_row) + at)
        low, high, turning = head + at, head + (pairs + at), lane_numbers() < pairs - at
        a, b = load(low), load(high)
        store(low, where(turning, fma(a, cos, b * sin * -1.0), a))
        store(high, where(turning, fma(b, cos, a * sin), b))


@inline
def _round(source: Pointer, size: int, target: Pointer) -> None:
    for at in range(0, size, LANES):
        store(target + at, load(source + at))
