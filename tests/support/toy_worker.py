"""A worker for a toy model, which checks every plan against the protocol.

The KV of a position is a hash of all that it depends on. So a block that is shared wrongly,
written twice or read too early is seen at once, and the right output is known without a scheduler.
"""

from dataclasses import dataclass
from functools import cache

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.messages import (
    MAX_PLANS_IN_FLIGHT,
    FinishReason,
    Logprobs,
    SeatFailure,
    SeatScores,
    SeatToken,
    StepResult,
    WorkerSpec,
)

VOCAB_SIZE = 50
CRASH = 101  # a prompt token that kills the worker that computes it
NAN = 102  # one that spoils the KV of its whole chunk, and fails its request
_SPOILED = -1


class CrashError(Exception):
    pass


@cache
def toy_spec(
    block_size=4,
    num_blocks=64,
    max_model_len=64,
    max_num_seqs=4,
    max_num_batched_tokens=16,
    static_shapes=False,
    long_context_start=None,
):
    limits = ShapeLimits(
        block_size, num_blocks, max_model_len, max_num_seqs, max_num_batched_tokens
    )
    return WorkerSpec(
        fingerprint="toy",
        buckets=build_buckets(BucketSettings(), limits),
        static_shapes=static_shapes,
        long_context_start=long_context_start,
        **limits._asdict(),
    )


def _kv(token_ids, sampling, is_long):
    chain = [hash((sampling.adapter or 0, is_long))]
    for token_id in token_ids:
        chain.append(hash((chain[-1], token_id)))
    return chain[1:]


def _is_long(token_ids, spec):
    return spec.long_context_start is not None and len(token_ids) > spec.long_context_start


def _draw(kv, sampling):
    return hash((kv, sampling.seed)) % VOCAB_SIZE


def _finish_reason(token_ids, num_prompt_tokens, sampling, spec):
    if token_ids[-1] in sampling.end_token_ids:
        return FinishReason.STOP
    max_length = min(num_prompt_tokens + sampling.max_tokens, spec.max_model_len)
    return FinishReason.LENGTH if len(token_ids) >= max_length else None


def expected_output(request, spec):
    token_ids, sampling = list(request.token_ids), request.sampling
    while sampling.max_tokens:
        token_ids.append(_draw(_kv(token_ids, sampling, _is_long(token_ids, spec))[-1], sampling))
        if _finish_reason(token_ids, request.num_prompt_tokens, sampling, spec):
            break
    return token_ids[request.num_prompt_tokens :]


@dataclass
class _Seat:
    admission: object
    token_ids: list
    is_long: bool
    blocks: list
    has_ended: bool = False


class ToyWorker:
    def __init__(self, spec, guesses=False):
        self.spec = spec
        self._guesses = guesses
        self._cache = {}
        self._seats = {}
        self._compiled_grammars = set()
        self._num_steps = 0

    def step(self, plan):
        assert plan.number == self._num_steps
        self._num_steps += 1
        for admission in plan.admissions:
            assert 0 <= admission.seat < self.spec.max_num_seqs
            token_ids = list(admission.token_ids)
            self._seats[admission.seat] = _Seat(
                admission, token_ids, _is_long(token_ids, self.spec), []
            )
        for grant in plan.grants:
            assert all(0 <= block < self.spec.num_blocks for block in grant.block_ids)
            self._seats[grant.seat].blocks += grant.block_ids

        spans = [(c.seat, c.start, c.start + c.num_tokens) for c in plan.chunks]
        for number in plan.decodes:
            length = len(self._seats[number].token_ids)
            spans.append((number, length - 1, length))
        assert len({number for number, _, _ in spans}) == len(spans)
        spans = [span for span in spans if not self._seats[span[0]].has_ended]
        self._check_shapes(plan)
        self._check_writers(spans)

        result = StepResult(plan.number, [])
        for span in spans:
            self._compute(*span, result)
            if self._guesses and span[0] in plan.decodes:
                self._guess(span[0], result)
        return result

    def _guess(self, number, result):
        """Up to three guesses, of which those up to an odd token are right."""
        seat, size = self._seats[number], self.spec.block_size
        first = len(seat.token_ids) - 1
        room = len(seat.blocks) * size
        if self.spec.long_context_start and not seat.is_long:
            room = min(room, self.spec.long_context_start)
        for position in range(first, min(first + 3, room - MAX_PLANS_IN_FLIGHT + 1)):
            is_right = position + 1 == len(seat.token_ids) and seat.token_ids[-1] % 2 == 0
            if is_right and not seat.has_ended:
                self._compute(number, position, position + 1, result)
            else:
                self._cache[seat.blocks[position // size], position % size] = "a wrong guess"

    def _num_blocks(self, num_tokens):
        return -(-num_tokens // self.spec.block_size)

    def _check_shapes(self, plan):
        assert plan.chunks or plan.decodes
        assert (plan.prefill_bucket is None) == (not plan.chunks)
        assert (plan.decode_bucket is None) == (not plan.decodes)
        num_tokens = sum(chunk.num_tokens for chunk in plan.chunks)
        if not self.spec.static_shapes:
            assert num_tokens + len(plan.decodes) <= self.spec.max_num_batched_tokens
            return
        if bucket := plan.prefill_bucket:
            assert bucket in self.spec.buckets.prefill
            assert num_tokens <= bucket.num_tokens <= self.spec.max_num_batched_tokens
            assert sum(self._num_blocks(c.start) for c in plan.chunks) <= bucket.num_context_blocks
        if bucket := plan.decode_bucket:
            assert bucket in self.spec.buckets.decode
            assert len(plan.decodes) <= bucket.num_rows
            rows = [self._seats[n] for n in plan.decodes if not self._seats[n].has_ended]
            assert sum(self._num_blocks(len(seat.token_ids)) for seat in rows) <= bucket.num_blocks

    def _check_writers(self, spans):
        """No other sequence of a step reads or writes a block that one writes."""
        used = [
            block for n, _, end in spans for block in self._seats[n].blocks[: self._num_blocks(end)]
        ]
        for number, start, end in spans:
            blocks = self._seats[number].blocks
            assert start < end <= len(self._seats[number].token_ids)
            assert len(blocks) >= self._num_blocks(end)
            written = blocks[start // self.spec.block_size : self._num_blocks(end)]
            assert all(used.count(block) == 1 for block in written)

    def _compute(self, number, start, end, result):
        seat, size = self._seats[number], self.spec.block_size
        sampling, new_tokens = seat.admission.sampling, seat.token_ids[start:end]
        if CRASH in new_tokens:
            raise CrashError
        assert seat.is_long == _is_long(seat.token_ids, self.spec)

        slots = [(seat.blocks[position // size], position % size) for position in range(end)]
        kv = _kv(seat.token_ids[:end], sampling, seat.is_long)
        context = [self._cache.get(slot) for slot in slots[:start]]
        # The scheduler cannot know of a failure yet when it makes the next plan.
        if _SPOILED in context or NAN in seat.token_ids[:end]:
            kv = [_SPOILED] * end
        else:
            assert context == kv[:start]
        self._cache.update(zip(slots[start:], kv[start:], strict=True))

        if NAN in seat.token_ids[:end]:
            seat.has_ended = True
            self._cache.update(
                ((block, offset), _SPOILED)
                for block in seat.blocks[self._num_blocks(end) :]
                for offset in range(size)
            )
            result.failures.append(SeatFailure(number, "not finite"))
            return
        self._score(number, start, end, result)
        if end == len(seat.token_ids):
            self._sample(number, kv[-1], result)

    def _score(self, number, start, end, result):
        admission = self._seats[number].admission
        token_ids = self._seats[number].token_ids
        if (
            admission.sampling.prompt_logprobs is not None
            and len(token_ids) == admission.num_prompt_tokens
        ):
            logprobs = [Logprobs(-token, [], []) for token in token_ids[start + 1 : end + 1]]
            result.scores.append(SeatScores(number, start + 1, logprobs))

    def _sample(self, number, kv, result):
        seat = self._seats[number]
        sampling = seat.admission.sampling
        if sampling.grammar and sampling.grammar not in self._compiled_grammars:
            self._compiled_grammars.add(sampling.grammar)
            result.deferred.append(number)
            seat.has_ended = True
        elif sampling.max_tokens:
            seat.token_ids.append(_draw(kv, sampling))
            reason = _finish_reason(
                seat.token_ids, seat.admission.num_prompt_tokens, sampling, self.spec
            )
            seat.has_ended = reason is not None
            result.tokens.append(SeatToken(number, seat.token_ids[-1], None, reason))
