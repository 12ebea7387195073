"""Rotates a pass's queries and keys, and writes its keys and values to the cache, in one launch.

The tokens of a tile share a product with the values, where a weight of 0 would not stop a NaN. So
a token that has overflowed is stored as a value of zeros with a key of NaNs, which reach only the
tokens that see it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gaudi_serve.kernels.cuda.tiling import padded_head_size
from gaudi_serve.kernels.interface import AttentionSpec, Rotary
from gaudi_serve.kernels.portable.attention import Cache
from gaudi_serve.kernels.portable.layers import OVERFLOW
from gaudi_serve.kernels.portable.padding import Tokens


def rotate_and_store(
    qkv: Tensor,
    tokens: Tokens,
    spec: AttentionSpec,
    rotary: Rotary | None,
    keys: Cache,
    values: Cache,
) -> Tensor:
    """Returns the queries, as [tokens, heads, features]."""
    queries = qkv.new_empty(len(qkv), spec.num_heads, spec.head_size)
    group = spec.num_heads // spec.num_kv_heads
    _rotate_and_store[len(qkv), spec.num_kv_heads](
        *(qkv, queries, keys.rows, values.rows, tokens.slots, tokens.rotary_rows),
        cos=rotary and rotary.cos,
        sin=rotary and rotary.sin,
        num_pairs=rotary.cos.shape[1] if rotary else 0,
        num_kv_heads=spec.num_kv_heads,
        group=group,
        head_size=spec.head_size,
        height=triton.next_power_of_2(group + 2),
        width=padded_head_size(spec),
        overflow=OVERFLOW,
        largest=torch.finfo(keys.rows.dtype).max,
    )
    return queries


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    rotary_rows: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    num_pairs: tl.constexpr,
    num_kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    overflow: tl.constexpr,
    largest: tl.constexpr,
) -> None:
    """A program has one token's rows for one key head: its queries, its key, and its value."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, features = tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    is_given = (rows < group + 2) & (features < head_size)
    heads = tl.where(rows < group, kv_head * group + rows, rows * num_kv_heads + kv_head)
    source = qkv + (token * (group + 2) * num_kv_heads + heads) * head_size
    slot = tl.load(slots + token).to(tl.int64)
    x = tl.load(source + features, is_given, 0.0).to(tl.float32)
    has_overflowed = tl.min((tl.abs(x) < overflow).to(tl.int32)) == 0

    if cos is not None:
        is_first, turns = features < num_pairs, features < 2 * num_pairs
        partners = features + tl.where(is_first, num_pairs, -num_pairs)
        partner = tl.load(source + partners, is_given & turns, 0.0).to(tl.float32)
        angles = tl.load(rotary_rows + token) * num_pairs + features % num_pairs
        turned = x * tl.load(cos + angles)
        turned += tl.where(is_first, -partner, partner) * tl.load(sin + angles)
        x = tl.where(turns & (rows <= group), turned, x)

    places = (token * group * num_kv_heads + heads) * head_size + features
    tl.store(queries + places, x, is_given & (rows < group))
    x = tl.minimum(tl.maximum(x, -largest), largest)
    x = tl.where(has_overflowed, tl.where(rows == group, float("nan"), 0.0), x)
    places = (slot * num_kv_heads + kv_head) * head_size + features + 0 * rows
    tl.store(keys + places, x, is_given & (rows == group))
    tl.store(values + places, x, is_given & (rows == group + 1))
