"""The sampler's stages, as `kernels.sampling` defines them. Logits are float32 [rows, vocabulary].

Integers stay within int32, which is all that Gaudi computes in.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_serve.kernels.interface import HeadWeights
from gaudi_serve.kernels.portable.layers import soft_cap
from gaudi_serve.kernels.sampling import MAX_TOP_LOGPROBS, MIX_MULTIPLIERS, NO_TOKEN, TOKEN_STRIDE

FLOAT32 = torch.finfo(torch.float32)


def project(hidden: Tensor, tokens: Tensor, head: HeadWeights) -> tuple[Tensor, Tensor]:
    """The logits of those tokens, and for each row whether all of them are finite."""
    logits = F.linear(hidden.index_select(0, tokens), head.weight).float() * head.scale
    return soft_cap(logits, head.softcap), (logits.abs() <= FLOAT32.max).all(-1)


def edit(
    logits: Tensor, places: Tensor, biases: Tensor, penalties: Tensor, offsets: Tensor
) -> Tensor:
    """`places` index the flattened logits. Naming one twice, alike, edits it once."""
    old = logits.flatten().index_select(0, places) + biases
    new = torch.where(old > 0, old / penalties, old * penalties).clamp(max=FLOAT32.max)
    return logits.flatten().index_copy(0, places.long(), new + offsets).view_as(logits)


def restrict(logits: Tensor, allowed: Tensor) -> Tensor:
    shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
    bits = ((allowed[..., None] >> shifts) & 1).flatten(1)[:, : logits.shape[1]]
    return torch.where(bits == 1, logits, -torch.inf)


def temper(logits: Tensor, temperatures: Tensor, min_ps: Tensor) -> Tensor:
    """Divide by the temperature and apply min-p. The largest logit becomes 0, so none overflows."""
    divisors = torch.where(temperatures < FLOAT32.tiny, 1, temperatures)
    logits = (logits - logits.amax(-1, keepdim=True)) / divisors[:, None]
    return torch.where(logits >= min_ps.log()[:, None], logits, -torch.inf)


def truncate(logits: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Apply top-k and then top-p, each as the lowest logit that stays."""
    ranked = logits.sort(descending=True).values
    size = logits.shape[1]
    last = torch.where(top_ks > 0, top_ks.clamp(max=size), size) - 1
    floor = ranked.gather(1, last[:, None].long())
    probabilities = torch.where(ranked >= floor, ranked, -torch.inf).softmax(-1)
    likelier = F.pad(probabilities.cumsum(-1)[:, :-1], (1, 0))
    stays = (likelier < top_ps[:, None]) | (top_ps[:, None] >= 1)
    floor = floor.maximum(torch.where(stays, ranked, ranked[:, :1]).amin(-1, keepdim=True))
    return torch.where(logits >= floor, logits, -torch.inf)


def perturb(logits: Tensor, keys: Tensor, temperatures: Tensor) -> Tensor:
    tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    bits = _mix(keys[:, None] ^ (tokens * _signed(TOKEN_STRIDE)))
    uniform = (_shift_right(bits, 9).float() + 0.5) / 2**23
    return torch.where(temperatures[:, None] > 0, logits - (-uniform.log()).log(), logits)


def choose(logits: Tensor, is_finite: Tensor, forced: Tensor) -> Tensor:
    """A row in which every token was forbidden has no winner either."""
    winners = torch.where(logits.amax(-1) > -torch.inf, logits.argmax(-1).int(), NO_TOKEN)
    return torch.where(is_finite, torch.where(forced == NO_TOKEN, winners, forced), NO_TOKEN)


def score(logits: Tensor, winners: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `SampledLogprobs`."""
    logprobs = logits.log_softmax(-1)
    top, top_token_ids = logprobs.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]))
    chosen = logprobs.gather(1, winners.clamp(min=0)[:, None].long())
    return chosen.flatten(), top_token_ids.int(), top


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift_right(bits, 16)) * _signed(MIX_MULTIPLIERS[0])
    bits = (bits ^ _shift_right(bits, 13)) * _signed(MIX_MULTIPLIERS[1])
    return bits ^ _shift_right(bits, 16)


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """As on unsigned integers."""
    return (bits >> count) & (2 ** (32 - count) - 1)


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31
