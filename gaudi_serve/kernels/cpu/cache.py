"""One layer's KV cache, and the kernel that writes new tokens there.

For each block and KV head, the keys and then the values lie as panels, one after another, so that
attention is two ordinary products. The keys' columns are the block's tokens, and their depth is
the head. For the values it is the other way round. The last panel of each may be narrow.
"""

from dataclasses import dataclass

import numpy as np

from gaudi_serve.kernels.cpu.buffers import Buffer, prefetch_all, row_of
from gaudi_serve.kernels.cpu.inputs import BLOCK, FIRST_TOKEN, NUM_TOKENS, WRITE_FIELDS, Inputs
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import (
    Pointer,
    item_bytes,
    pointer_to,
    prefetch_to_write,
    stack,
)
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Program, Stage, Thread
from gaudi_serve.kernels.cpu.native.vectors import load_words, store_first
from gaudi_serve.kernels.cpu.numbers import encode, load
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, Panel, Rows
from gaudi_serve.kernels.cpu.rotary import HEAD_ROOM, Rotation, rotate

_PAGE_BYTES = 4096
_TOKENS_AHEAD = 3


@dataclass(frozen=True, eq=False)
class Heads(Struct):
    num_kv_heads: int
    group: int  # query heads for each KV head
    size: int
    stride: int  # in the buffers of queries and of results: `size`, in whole panels


@dataclass(frozen=True, eq=False)
class Cache(Struct):
    data: Pointer  # [blocks, KV heads, keys then values]
    num_kv_heads: int
    head_size: int
    block_size: int
    key_depth: int  # the two sizes, in whole steps
    value_depth: int
    entry_size: int

    @classmethod
    def empty(cls, num_blocks: int, heads: Heads, block_size: int, dtype: type) -> "Cache":
        depths = memory.round_up(heads.size, STEP), memory.round_up(block_size, STEP)
        entry_size = depths[0] * block_size + depths[1] * heads.size
        data = memory.reserve((num_blocks, heads.num_kv_heads, entry_size), dtype)
        cache = cls(data, heads.num_kv_heads, heads.size, block_size, *depths, entry_size)
        Program([Stage(_make_resident, cache, tasks_each=num_blocks)]).run()
        return cache


def _make_resident(cache: Cache, block: int, _thread: Thread) -> int:
    """Takes the page faults now: in a virtual machine they slow requests by up to a tenth."""
    size = cache.num_kv_heads * cache.entry_size
    for at in range(block * size, (block + 1) * size, _PAGE_BYTES // item_bytes(cache.data)):
        cache.data[at] = 0
    return 0


@inline
def key_panel(cache: Cache, block: int, kv_head: int, first_token: int) -> Panel:
    keys = cache.data + (block * cache.num_kv_heads + kv_head) * cache.entry_size
    width = min(PANEL, cache.block_size - first_token)
    return Panel(keys + first_token * cache.key_depth, width * item_bytes(keys))


@inline
def value_panel(cache: Cache, block: int, kv_head: int, first_feature: int) -> Panel:
    values = key_panel(cache, block, kv_head, cache.block_size).data
    width = min(PANEL, cache.head_size - first_feature)
    return Panel(values + first_feature * cache.value_depth, width * item_bytes(values))


@dataclass(frozen=True, eq=False)
class Writing(Struct):
    inputs: Inputs
    heads: Heads
    qkv: Buffer
    rotation: Rotation
    cache: Cache
    depth_multiple: int  # of attention's tile


def write(job: Writing, task: int, _thread: Thread) -> int:
    """A task is one KV head of the new tokens of one block."""
    inputs, heads = job.inputs, job.heads
    index, kv_head = divmod(task, heads.num_kv_heads)
    entry = inputs.writes + index * WRITE_FIELDS
    key = (heads.num_kv_heads * heads.group + kv_head) * heads.size
    value = key + heads.num_kv_heads * heads.size
    rotated, last = stack(job.cache.data, HEAD_ROOM), inputs.all_rows.count[0] - 1
    for token in range(entry[FIRST_TOKEN], entry[FIRST_TOKEN] + entry[NUM_TOKENS]):
        row = inputs.token_rows[token]
        qkv, offset = row_of(job.qkv, row), inputs.positions[row] % inputs.block_size
        if token == entry[FIRST_TOKEN] or offset % LANES == 0:
            _claim_keys(job.cache, entry[BLOCK], kv_head, offset)
        later = row_of(job.qkv, inputs.token_rows[min(token + _TOKENS_AHEAD, last)])
        prefetch_all(later + key, heads.size)
        prefetch_all(later + value, heads.size)
        rotate(job.rotation, qkv + key, inputs.rotary_rows[row], rotated)
        _put_value(job.cache, entry[BLOCK], kv_head, offset, qkv + value)
        _put_key(job.cache, entry[BLOCK], kv_head, offset, rotated)
    # Products read whole steps: old values there would get the weight 0, but might be NaN.
    end = offset + 1
    _clear_values(job.cache, entry[BLOCK], kv_head, end, end + -end % job.depth_multiple)
    return 0


@inline
def _key_column(cache: Cache, block: int, kv_head: int, offset: int) -> Rows:
    panel = key_panel(cache, block, kv_head, offset - offset % PANEL)
    words = pointer_to(np.int32, panel.data) + offset % PANEL
    return Rows(words, panel.step_words // item_bytes(cache.data))


@inline
def _claim_keys(cache: Cache, block: int, kv_head: int, offset: int) -> None:
    column = _key_column(cache, block, kv_head, offset)
    for word in range(cache.key_depth * item_bytes(cache.data) // 4):
        prefetch_to_write(column.data + word * column.stride)


@inline
def _put_key(cache: Cache, block: int, kv_head: int, offset: int, key: Pointer) -> None:
    column = _key_column(cache, block, kv_head, offset)
    for word in range(cache.key_depth * item_bytes(key) // 4):
        column.data[word * column.stride] = pointer_to(np.int32, key)[word]


@inline
def _put_value(cache: Cache, block: int, kv_head: int, offset: int, value: Pointer) -> None:
    """Merges each feature into the word that it shares with the neighbouring tokens."""
    size = item_bytes(cache.data)
    word_row, byte = divmod(offset * size, 4)
    for feature in range(0, cache.head_size, LANES):
        panel = value_panel(cache, block, kv_head, feature - feature % PANEL)
        width = panel.step_words // size
        target = pointer_to(np.int32, panel.data) + (word_row * width + feature % PANEL)
        bits = encode(cache.data, load(value + feature)) << 8 * byte
        prefetch_to_write(target + 2 * width)
        kept = load_words(target) & (1 << 8 * byte) - 1
        store_first(target, kept | bits, cache.head_size - feature)


@inline
def _clear_values(cache: Cache, block: int, kv_head: int, start: int, end: int) -> None:
    """Those of the tokens from `start` to `end`. `_put_value` has cleared the rest of its word."""
    size = item_bytes(cache.data)
    for feature in range(0, cache.head_size, PANEL):
        panel = value_panel(cache, block, kv_head, feature)
        width = panel.step_words // size
        for word in range((start * size + 3) // 4 * width, end * size // 4 * width):
            pointer_to(np.int32, panel.data)[word] = 0
