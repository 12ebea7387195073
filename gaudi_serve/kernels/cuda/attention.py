"""Attention that reads the paged cache in place, for prompts and decodes alike.

A program takes one tile of tokens and one key head. It walks its share of the keys with a running
softmax, so no score reaches memory. Where a tile has several shares, a second launch joins them.
A program reads only its own sequence's filled slots, so what a block held before cannot reach it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gaudi_serve.kernels.cuda.cache import rotate_and_store
from gaudi_serve.kernels.cuda.inputs import Inputs
from gaudi_serve.kernels.cuda.rowwise import Norm
from gaudi_serve.kernels.cuda.tiling import MAX_SPLITS, padded_head_size
from gaudi_serve.kernels.interface import AttentionSpec, Rotary
from gaudi_serve.kernels.portable.attention import HIDDEN, Cache
from gaudi_serve.kernels.portable.backend import Backend

_HIDDEN = tl.constexpr(HIDDEN)


class TiledAttention:
    def __init__(self, backend: Backend, spec: AttentionSpec, rotary: Rotary | None) -> None:
        self.spec = spec
        self._backend, self._rotary = backend, rotary
        self._norms = [Norm(backend, w) if w else None for w in (spec.query_norm, spec.key_norm)]
        self.allocate(0)

    def allocate(self, num_blocks: int) -> None:
        self.keys = Cache(self._backend, self.spec, num_blocks)
        self.values = Cache(self._backend, self.spec, num_blocks)

    def __call__(self, qkv: Tensor, inputs: Inputs) -> Tensor:
        spec = self.spec
        sizes = [n * spec.head_size for n in (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)]
        for norm, heads in zip(self._norms, qkv.split(sizes, 1), strict=False):
            if norm:
                norm.apply_in_place(heads)
        queries = rotate_and_store(qkv, inputs.tokens, spec, self._rotary, self.keys, self.values)
        return self._attend(queries, inputs).flatten(1)

    def _attend(self, queries: Tensor, inputs: Inputs) -> Tensor:
        spec, tiling = self.spec, inputs.tiling
        results = torch.empty_like(queries)
        shares, levels = results, None
        if tiling.num_splits > 1:
            shape = (len(queries) * spec.num_heads, tiling.num_splits)
            shares = queries.new_empty(*shape, spec.head_size, dtype=torch.float32)
            levels = queries.new_empty(shape, dtype=torch.float32)
        sizes = {"head_size": spec.head_size, "width": padded_head_size(spec)}
        _attend[len(inputs.tiles) * spec.num_kv_heads, tiling.num_splits](
            *(queries, self.keys.rows, self.values.rows, inputs.tiles, inputs.block_ids),
            *(shares, levels, spec.scale),
            window=spec.window,
            softcap=spec.softcap,
            num_kv_heads=spec.num_kv_heads,
            group=spec.num_heads // spec.num_kv_heads,
            block_size=self.keys.block_size,
            num_rows=tiling.num_rows,
            num_keys=tiling.num_keys,
            num_warps=tiling.num_warps,
            num_stages=tiling.num_stages,
            **sizes,
        )
        if levels is not None:
            _join[(len(levels),)](shares, levels, results, tiling.num_splits, MAX_SPLITS, **sizes)
        return results


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tiles: tl.tensor,
    block_ids: tl.tensor,
    shares: tl.tensor,  # [tokens * heads, splits, features]: the result over each share alone
    levels: tl.tensor,  # [tokens * heads, splits]: the log of a share's weight; None without splits
    scale: float,
    window: tl.constexpr,
    softcap: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    block_size: tl.constexpr,
    num_rows: tl.constexpr,
    num_keys: tl.constexpr,
    head_size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    tile, kv_head = tiles + tl.program_id(0) // num_kv_heads * 4, tl.program_id(0) % num_kv_heads
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first_token, num_tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = block_ids + tl.load(tile + 3)
    if num_tokens == 0:
        return

    rows, features = tl.arange(0, num_rows), tl.arange(0, width)[None, :]
    is_row, is_feature = rows < num_tokens * group, features < head_size
    positions = first_position + (rows // group)[:, None]
    heads = ((first_token + rows // group) * num_kv_heads + kv_head) * group + rows % group
    heads = heads.to(tl.int64)
    q = tl.load(queries + heads[:, None] * head_size + features, is_row[:, None] & is_feature, 0.0)

    start, end = 0, first_position + num_tokens
    if window is not None:
        start = tl.maximum(first_position - window + 1, 0)
    share = tl.cdiv(end - start, num_keys * num_splits) * num_keys
    start += split * share
    end = tl.minimum(end, start + share)

    largest = tl.full([num_rows], _HIDDEN, tl.float32)
    total = tl.zeros([num_rows], tl.float32)
    result = tl.zeros([num_rows, width], tl.float32)
    for at in range(start, end, num_keys):
        seen = at + tl.arange(0, num_keys)
        blocks = tl.load(table + seen // block_size, seen < end, 0) + 1  # after the padding block
        slots = blocks.to(tl.int64) * block_size + seen % block_size
        places = (slots[:, None] * num_kv_heads + kv_head) * head_size + features
        is_filled = (seen < end)[:, None] & is_feature
        k = tl.load(keys + places, is_filled, 0.0).to(q.dtype)
        v = tl.load(values + places, is_filled, 0.0).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        is_visible = seen[None, :] <= positions
        if window is not None:
            is_visible &= seen[None, :] > positions - window
        scores = tl.where(is_visible, scores, -float("inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total, largest = total * decay + tl.sum(weights, 1), new_largest
        result = tl.dot(weights.to(q.dtype), v, result * decay[:, None], input_precision="ieee")

    outputs = heads * num_splits + split
    result /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(shares + outputs[:, None] * head_size + features, result, is_row[:, None] & is_feature)
    if levels is not None:
        tl.store(levels + outputs, largest + tl.log(total), is_row)


@triton.jit(do_not_specialize=["num_splits"])
def _join(
    shares: tl.tensor,
    levels: tl.tensor,
    results: tl.tensor,
    num_splits: int,
    max_splits: tl.constexpr,
    head_size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    head, features = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    splits = head * num_splits + tl.arange(0, max_splits)[:, None]
    is_split, is_feature = splits < (head + 1) * num_splits, features < head_size
    level = tl.load(levels + splits, is_split, -float("inf"))
    share = tl.load(shares + splits * head_size + features, is_split & is_feature, 0.0)
    weights = tl.exp(level - tl.max(level))
    result = tl.sum(share * weights, 0) / tl.sum(weights)
    tl.store(results + head * head_size + features, result, is_feature)
