"""What every device's sampler computes.

For each row, from float32 logits:

1. Logprobs are taken, if the row asks for them.
2. Its `LogitEdits` and then its mask of allowed tokens are applied.
3. At temperature 0 the first of the largest logits wins. Otherwise logits are divided by the
   temperature, and min-p, top-k and top-p each narrow what the one before has left. Top-p keeps a
   token while the likelier ones sum to less than p. Equal logits stay or go together.
4. The token with the largest logit + noise wins, where, in unsigned 32-bit arithmetic,

       bits  = mix(key ^ (token * TOKEN_STRIDE))
       noise = -log(-log(((bits >> 9) + 0.5) / 2**23))

   This is a draw from the softmax (the Gumbel-max trick) that depends on nothing but the row's key,
   so neither neighbours nor a restart on another worker can change it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS = 20
NO_TOKEN = -1

TOKEN_STRIDE = 0x9E3779B9
MIX_MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)


def mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(MIX_MULTIPLIERS[0])
    bits = (bits ^ (bits >> 13)) * np.uint32(MIX_MULTIPLIERS[1])
    return bits ^ (bits >> np.uint32(16))


def noise_keys(seeds: NDArray[np.uint32], positions: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return mix(mix(seeds) + positions * np.uint32(TOKEN_STRIDE))


class LogitEdits(NamedTuple):
    """At most one for each row and token, in vLLM's order:

    logit += bias
    logit = (logit / penalty if logit > 0 else logit * penalty) + offset
    """

    rows: NDArray[np.int32]  # [edits], ascending
    token_ids: NDArray[np.int32]
    biases: NDArray[np.float32]  # -inf forbids the token
    penalties: NDArray[np.float32]
    offsets: NDArray[np.float32]


@dataclass(frozen=True)
class SampleRows:
    """The settings of each row to sample. A feature that no row uses is None."""

    keys: NDArray[np.uint32]  # [rows]
    temperatures: NDArray[np.float32]
    top_ks: NDArray[np.int32]  # 0 keeps all
    top_ps: NDArray[np.float32]
    min_ps: NDArray[np.float32]
    edits: LogitEdits | None = None
    allowed: NDArray[np.int32] | None = None  # [rows, ceil(vocabulary / 32)]: a bit for each token
    wants_logprobs: NDArray[np.bool_] | None = None  # [rows]
    forced_token_ids: NDArray[np.int32] | None = None  # [rows]: the winner, unless NO_TOKEN


class SampledLogprobs(NamedTuple):
    """Meaningful only in the rows that asked for them."""

    chosen: NDArray[np.float32]  # [rows]
    top_token_ids: NDArray[np.int32]  # [rows, min(MAX_TOP_LOGPROBS, vocabulary)], likeliest first
    top: NDArray[np.float32]


class Samples(NamedTuple):
    token_ids: NDArray[np.int32]  # [rows]; NO_TOKEN if the row's sequence met a non-finite value
    logprobs: SampledLogprobs | None
