"""A running request, as its worker sees it. All of it is rebuilt from the request's tokens."""

from concurrent.futures import Future

import numpy as np
from llguidance import LLMatcher

from gaudi_serve.executor.edits import TokenEdits
from gaudi_serve.executor.guesses import Guess, History
from gaudi_serve.kernels.interface import NO_ADAPTER
from gaudi_serve.kernels.sampling import noise_keys
from gaudi_serve.messages import MAX_PLANS_IN_FLIGHT, Admission, FinishReason, WorkerSpec

_KEYS_AT_ONCE = 128


class Seat:
    def __init__(
        self, admission: Admission, spec: WorkerSpec, grammar: Future[LLMatcher] | None
    ) -> None:
        sampling, num_prompt_tokens = admission.sampling, admission.num_prompt_tokens
        self.number = admission.seat
        self.sampling = sampling
        self.token_ids = list(admission.token_ids)
        self.num_prompt_tokens = num_prompt_tokens
        self.num_blocks = 0
        self.has_ended = False
        self.adapter = NO_ADAPTER if sampling.adapter is None else sampling.adapter
        self.draw = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
        self.scores_prompt = sampling.prompt_logprobs is not None and not self.num_generated
        self._max_length = min(num_prompt_tokens + sampling.max_tokens, spec.max_model_len)
        self._block_size = spec.block_size
        self._history = History()
        self._keys: dict[int, int] = {}  # by position

        # LongRoPE's table holds the short rows and then the long ones.
        long_start = spec.long_context_start
        self.first_rotary_row = long_start if long_start and len(self.token_ids) > long_start else 0
        # A short request is admitted anew before it computes the first long position.
        self._end = long_start if long_start and not self.first_rotary_row else spec.max_model_len

        self.grammar = grammar
        self.matcher: LLMatcher | None = None
        self.edits = None
        if TokenEdits.are_needed(sampling):
            self.edits = TokenEdits(sampling, self.token_ids[:num_prompt_tokens])
            for token_id in self.token_ids[num_prompt_tokens:]:
                self.edits.count(token_id)

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def noise_key(self, position: int) -> int:
        if position not in self._keys:
            positions = np.arange(position, position + _KEYS_AT_ONCE, dtype=np.uint32)
            keys = noise_keys(np.array([self.sampling.seed], np.uint32), positions)
            self._keys = dict(enumerate(keys.tolist(), position))
        return self._keys[position]

    def next_mask(self) -> bytes | None:
        """A bit for each token that the grammar allows next, if there is one and it is compiled."""
        if self.grammar and not self.matcher and self.grammar.done():
            self.matcher = self.grammar.result().deep_copy()
            self.matcher.consume_tokens(self.token_ids[self.num_prompt_tokens :])
        return self.matcher.compute_bitmask() if self.matcher else None

    def next_edits(self) -> TokenEdits | None:
        """Call this after `next_mask`: a complete grammar may end before `min_tokens`."""
        if self.edits and self.sampling.min_tokens:
            is_complete = self.matcher is not None and self.matcher.is_stopped()
            self.edits.allow_end(is_complete or self.num_generated >= self.sampling.min_tokens)
        return self.edits

    def guess(self, most: int) -> Guess:
        """Nothing, if a draw's mask or edits depend on the token before it."""
        room = min(self.num_blocks * self._block_size, self._end)
        room -= MAX_PLANS_IN_FLIGHT - 1  # see `StepPlan`
        most = min(most, min(room, self._max_length - 1) - len(self.token_ids))
        if most <= 0 or self.grammar or self.edits:
            return Guess(0, [])
        return self._history.guess(self.token_ids, most)

    def append(self, token_id: int) -> FinishReason | None:
        """Take a sampled token, and say whether it is the last."""
        self.token_ids.append(token_id)
        if self.edits:
            self.edits.count(token_id)
        if self.matcher:
            self.matcher.consume_token(token_id)
        if token_id in self.sampling.end_token_ids or (self.matcher and self.matcher.is_stopped()):
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.token_ids) >= self._max_length else None
