"""An autograd function's `apply` takes no keywords, so neither do these."""

from enum import Enum

import torch
from habana_frameworks import require


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p, cos, sin, position_ids, offset, mode, /):
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    p, cos, sin = p.to(dtype), cos.to(dtype), sin.to(dtype)
    return torch.ops.hpu.rotary_pos_embedding(p, sin, cos, position_ids, offset, mode.value)


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        /,
    ):
        require(dropout_p == 0 and recompute_mode, "serving needs recompute mode and no dropout")
        require(not is_causal and valid_seq_len is None, "a mask rules out FusedSDPA's causal mode")
        require(seq_padding_type in ("left", "right"), "padding is on the left or on the right")
        return torch.ops.hpu.sdpa_recomp_fwd(q, k, v, attn_mask, scale, softmax_mode.lower())
