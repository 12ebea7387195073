"""One request's biases and penalties, kept up to date a token at a time."""

from array import array
from collections.abc import Sequence

import numpy as np

from gaudi_serve.kernels.sampling import LogitEdits
from gaudi_serve.messages import Sampling


class TokenEdits:
    """An entry for each token whose logit changes, so a step costs nothing per vocabulary entry."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._entries: dict[int, int] = {}
        self._generated: set[int] = set()
        self.token_ids = array("i")
        self.biases, self.penalties, self.offsets = array("f"), array("f"), array("f")
        for token_id, bias in sampling.logit_bias.items():
            self.biases[self._entry(token_id)] = bias
        if sampling.repetition_penalty != 1:
            for token_id in set(prompt):
                self.penalties[self._entry(token_id)] = sampling.repetition_penalty

    @staticmethod
    def are_needed(sampling: Sampling) -> bool:
        return bool(
            sampling.logit_bias
            or sampling.min_tokens
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )

    def count(self, token_id: int) -> None:
        """Take note of a generated token."""
        entry = self._entry(token_id)
        self.penalties[entry] = self._sampling.repetition_penalty
        self.offsets[entry] -= self._sampling.frequency_penalty
        if token_id not in self._generated:
            self._generated.add(token_id)
            self.offsets[entry] -= self._sampling.presence_penalty

    def allow_end(self, allowed: bool) -> None:
        for token_id in self._sampling.end_token_ids:
            bias = self._sampling.logit_bias.get(token_id, 0.0) if allowed else -np.inf
            self.biases[self._entry(token_id)] = bias

    def _entry(self, token_id: int) -> int:
        entry = self._entries.setdefault(token_id, len(self._entries))
        if entry == len(self.token_ids):
            self.token_ids.append(token_id)
            self.biases.append(0)
            self.penalties.append(1)
            self.offsets.append(0)
        return entry


def join_edits(by_row: dict[int, TokenEdits]) -> LogitEdits | None:
    edits = by_row.values()
    sizes = [len(row.token_ids) for row in edits]
    if not any(sizes):
        return None
    return LogitEdits(
        rows=np.repeat(np.array(list(by_row), np.int32), sizes),
        token_ids=np.concatenate([row.token_ids for row in edits]),
        biases=np.concatenate([row.biases for row in edits]),
        penalties=np.concatenate([row.penalties for row in edits]),
        offsets=np.concatenate([row.offsets for row in edits]),
    )
