"""Attention over a paged cache, in dense operations of static shape.

Sequences share matrix products here, where a weight of 0 would not stop a NaN. So a token that
has overflowed enters as zeros, which keeps the cache clean too, and leaves as infinity along with
the rest of its chunk. Those rows then stay non-finite until the sampler finds them.
"""

import torch
from torch import Tensor

from gaudi_serve.kernels.interface import AttentionSpec, Rotary
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.layers import Norm, soft_cap, zero_overflowed
from gaudi_serve.kernels.portable.padding import Blocks, PaddedBatch, Tokens

HIDDEN = -1e38  # a masked score; finite, since a whole block may be masked


class Cache:
    """One layer's keys, or its values."""

    def __init__(self, backend: Backend, spec: AttentionSpec, num_blocks: int) -> None:
        self.backend = backend
        self.block_size = backend.options.block_size
        self.is_fp8 = backend.options.cache_dtype == torch.float8_e4m3fn
        shape = ((num_blocks + 1) * self.block_size, spec.num_kv_heads, spec.head_size)
        self.rows = backend.zeros(shape, backend.options.cache_dtype)

    def write(self, slots: Tensor, rows: Tensor) -> Tensor:
        """Returns the rows as they will be read, so that chunking cannot change a result."""
        stored = self.backend.to_fp8(rows) if self.is_fp8 else rows
        self.backend.write_rows(self.rows, slots, stored)
        return self._widen(stored)

    def read(self, block_ids: Tensor) -> Tensor:
        """[blocks, block size, kv heads, features]"""
        return self._widen(self.rows.unflatten(0, (-1, self.block_size)).index_select(0, block_ids))

    def _widen(self, stored: Tensor) -> Tensor:
        return self.backend.from_fp8(stored) if self.is_fp8 else stored


class PagedAttention:
    def __init__(self, backend: Backend, spec: AttentionSpec, rotary: Rotary | None) -> None:
        self.backend = backend
        self.spec = spec
        self.rotary = rotary
        self.query_norm = Norm(backend, spec.query_norm) if spec.query_norm else None
        self.key_norm = Norm(backend, spec.key_norm) if spec.key_norm else None
        self.allocate(0)

    def allocate(self, num_blocks: int) -> None:
        self.keys = Cache(self.backend, self.spec, num_blocks)
        self.values = Cache(self.backend, self.spec, num_blocks)

    def __call__(self, qkv: Tensor, inputs: PaddedBatch) -> Tensor:
        tokens, blocks, is_decode = inputs
        qkv, is_sound = zero_overflowed(qkv)
        q, k, v = self._split_heads(qkv, inputs)
        # Before any read: otherwise Gaudi's compiler would copy the whole cache to write to it.
        k = self.keys.write(tokens.slots, k)
        v = self.values.write(tokens.slots, v)
        if is_decode:
            result = self._decode(q, tokens, blocks)
        else:
            result = self._prefill(q, k, v, tokens, blocks)
            is_sound = ~(_own_past(tokens) & ~is_sound.T).any(-1, keepdim=True)
        return torch.where(is_sound, result.flatten(1), torch.inf)  # Gaudi cannot compile a NaN

    def _split_heads(self, qkv: Tensor, inputs: PaddedBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, features]."""
        spec = self.spec
        heads = qkv.unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], dim=1)
        if self.query_norm is not None:
            q = self.query_norm(q, inputs)
        if self.key_norm is not None:
            k = self.key_norm(k, inputs)
        if self.rotary is None:
            return q, k, v
        cos = self.rotary.cos.index_select(0, inputs.tokens.rotary_rows)[:, None]
        sin = self.rotary.sin.index_select(0, inputs.tokens.rotary_rows)[:, None]
        return self._rotate(q, cos, sin), self._rotate(k, cos, sin), v

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        width = 2 * cos.shape[-1]
        if width == x.shape[-1]:
            return self.backend.rotate(x, cos, sin)
        return torch.cat([self.backend.rotate(x[..., :width], cos, sin), x[..., width:]], -1)

    def _prefill(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, blocks: Blocks) -> Tensor:
        """All chunks form one row, whose keys are the cached context and then the new tokens."""
        visible, key_positions = _own_past(tokens), tokens.positions
        if blocks.ids.shape[0]:
            positions, is_filled = self._slots(blocks)
            is_own = tokens.segments[:, None, None] == blocks.segments[:, None]
            visible = torch.cat([(is_own & is_filled).flatten(1), visible], 1)
            key_positions = torch.cat([positions.flatten(), key_positions])
            k = torch.cat([self.keys.read(blocks.ids).flatten(0, 1), k])
            v = torch.cat([self.values.read(blocks.ids).flatten(0, 1), v])
        if self.spec.window is not None:
            visible = visible & (key_positions > tokens.positions[:, None] - self.spec.window)

        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        if self.spec.softcap is None:
            result = self.backend.attend(q[None], k[None], v[None], visible, self.spec)[0]
        else:  # no fused attention caps its scores
            scores = self._scores(q.unflatten(0, (k.shape[0], -1)), k[:, None], visible)
            result = (scores.softmax(-1).to(v.dtype) @ v[:, None]).flatten(0, 1)
        return result.transpose(0, 1)

    def _decode(self, q: Tensor, tokens: Tokens, blocks: Blocks) -> Tensor:
        """Flat paged attention: each block meets its row's query, and each row sums its blocks.

        So the cost follows the number of blocks, not rows times the longest sequence.
        """
        positions, visible = self._slots(blocks)
        if self.spec.window is not None:
            visible = visible & (positions >= blocks.ends[:, None] - self.spec.window)
        rows = blocks.segments.clamp(min=0)
        owns = _arange(q.shape[0], rows)[:, None] == blocks.segments  # [rows, blocks]
        k = self.keys.read(blocks.ids).transpose(1, 2)  # [blocks, kv heads, block size, features]
        v = self.values.read(blocks.ids).transpose(1, 2)
        grouped = q.index_select(0, rows).unflatten(1, (k.shape[1], -1))
        scores = self._scores(grouped, k, visible[:, None, None]).flatten(1, 2)

        # A softmax over all the blocks of a row. Scores are [blocks, heads, block size].
        row_maxima = torch.where(owns[..., None], scores.amax(-1), HIDDEN).amax(1)
        weights = (scores - row_maxima.index_select(0, rows)[..., None]).exp()
        row_sums = owns.float() @ weights.sum(-1)
        weights = weights / row_sums.index_select(0, rows)[..., None]

        by_block = weights.to(v.dtype).unflatten(1, (v.shape[1], -1)) @ v
        return owns.to(v.dtype) @ by_block.flatten(1)

    def _scores(self, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
        if self.spec.large_scores:
            q, k = q.float(), k.float()
        scores = (q @ k.transpose(-1, -2)).float() * self.spec.scale
        return torch.where(visible, soft_cap(scores, self.spec.softcap), HIDDEN)

    def _slots(self, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Each slot's position, and whether it holds a token. Both are [blocks, block size]."""
        positions = blocks.starts[:, None] + _arange(self.keys.block_size, blocks.starts)
        return positions, positions < blocks.ends[:, None]


def _own_past(tokens: Tokens) -> Tensor:
    """[tokens, tokens]: whether the second is the first, or comes before it in its sequence."""
    is_own = tokens.segments[:, None] == tokens.segments
    return is_own & (tokens.positions[:, None] >= tokens.positions)


def _arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device)
