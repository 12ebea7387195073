"""Rotary position tables. transformers gives the frequencies of each scaled kind."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.interface import Rotary
from gaudi_serve.models.architecture import Architecture
from gaudi_serve.models.families import Config

# Dynamic scaling only sets in past `max_position_embeddings`, which stays its limit here.
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


class Positions:
    """How a model tells positions apart, and how many of them."""

    def __init__(self, config: Config, architecture: Architecture) -> None:
        self._config = config
        self._head_size = architecture.head_size
        self._rope = {} if architecture.names.position_embedding else config.rope_parameters
        self._kind = self._rope.get("rope_type", "")
        if self._rope and self._kind not in ROPE_TYPES:
            raise StartupError(f"rope type {self._kind!r} is not one of {', '.join(ROPE_TYPES)}")
        self._fraction = self._rope.get("partial_rotary_factor", 1.0)
        if self._fraction != 1 and not architecture.partial_rotary:
            raise StartupError(f"{config.model_type} takes no partial_rotary_factor but 1")
        self.rotary(1)  # malformed parameters fail now, before any download

    @property
    def limit(self) -> int:
        stated: int = self._config.max_position_embeddings
        if self._kind == "linear":
            return int(stated * self._rope["factor"])
        if self._kind == "yarn" and self._rope["factor"]:
            return max(stated, int(self._original_limit * self._rope["factor"]))
        return stated

    @property
    def _original_limit(self) -> int:
        return self._rope["original_max_position_embeddings"]

    def long_context_start(self, max_model_len: int) -> int | None:
        """The length past which LongRoPE takes its long factors, if a request can get there."""
        if self._kind == "longrope" and max_model_len > self._original_limit:
            return self._original_limit
        return None

    def rotary(self, max_model_len: int) -> Rotary | None:
        """A row for each position. With long factors, the rows of the short ones come first."""
        if not self._rope:
            return None
        start = self.long_context_start(max_model_len)
        lengths = [start, max_model_len] if start else [max_model_len]
        turns = torch.cat([self._turns(length) for length in lengths], dim=1)
        return Rotary(cos=turns[0], sin=turns[1])

    def _turns(self, length: int) -> Tensor:
        """[cos and sin, positions, pairs], for a sequence of this length."""
        if self._kind == "default":
            size = int(self._head_size * self._fraction)
            frequencies = 1.0 / self._rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
            scale = 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[self._kind](self._config, seq_len=length)
        angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
        return torch.stack([angles.cos(), angles.sin()]) * scale
