"""Runs the scheduler's plans, one step at a time."""

from concurrent.futures import wait

import numpy as np
from msgspec.structs import replace

from gaudi_serve.executor.guesses import share_rows
from gaudi_serve.executor.inputs import Span, build_batch, build_sample_rows
from gaudi_serve.executor.matchers import Matchers
from gaudi_serve.executor.outputs import record_samples
from gaudi_serve.executor.runner import Runner
from gaudi_serve.executor.seat import Seat
from gaudi_serve.kernels.interface import PendingSamples, Shape
from gaudi_serve.messages import StepPlan, StepResult

# Most grammars compile within this time, and a seat that misses it has to be admitted again.
_GRAMMAR_WAIT_S = 0.003


class Executor:
    def __init__(self, runner: Runner) -> None:
        self.spec = spec = runner.spec
        self.checkpoint = runner.checkpoint
        self._runner = runner
        self._matchers = Matchers(runner.checkpoint)
        self._seats: dict[int, Seat] = {}
        max_blocks = -(-spec.max_model_len // spec.block_size)
        self._block_tables = np.zeros((spec.max_num_seqs, max_blocks), np.int32)
        self._counters = runner.device.counters()

    def step(self, plan: StepPlan) -> StepResult:
        self._update_seats(plan)
        passes = self._passes(plan)
        pending = [self._start(spans, shape) for spans, shape in passes]
        num_guessed = sum([len(span.guesses) for spans, _ in passes for span in spans])
        result = StepResult(plan.number, tokens=[], num_guessed_tokens=num_guessed)
        for (spans, _), samples in zip(passes, self._runner.device.fetch(pending), strict=True):
            record_samples(spans, samples, result)

        before, self._counters = self._counters, self._runner.device.counters()
        return replace(
            result,
            num_compiles=self._counters.num_compiles - before.num_compiles,
            num_cpu_fallbacks=self._counters.num_cpu_fallbacks - before.num_cpu_fallbacks,
        )

    def close(self) -> None:
        self._matchers.close()
        self._runner.close()

    def _update_seats(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            grammar = admission.sampling.grammar
            compiled = None if grammar is None else self._matchers.compile(grammar)
            self._seats[admission.seat] = Seat(admission, self.spec, compiled)
        for grant in plan.grants:
            seat = self._seats[grant.seat]
            end = seat.num_blocks + len(grant.block_ids)
            self._block_tables[grant.seat, seat.num_blocks : end] = grant.block_ids
            seat.num_blocks = end

    def _passes(self, plan: StepPlan) -> list[tuple[list[Span], Shape | None]]:
        """The plan's forward passes, without the seats that ended after it was made."""
        chunks = [
            Span(seat, chunk.start, chunk.start + chunk.num_tokens)
            for chunk in plan.chunks
            if not (seat := self._seats[chunk.seat]).has_ended
        ]
        decodes = [
            Span(seat, len(seat.token_ids) - 1, len(seat.token_ids))
            for number in plan.decodes
            if not (seat := self._seats[number]).has_ended
        ]
        if not self.spec.static_shapes:
            spans = decodes + chunks if chunks else self._with_guesses(decodes)
            return [(spans, None)] if spans else []
        passes: list[tuple[list[Span], Shape | None]] = []
        if chunks and plan.prefill_bucket:
            passes.append((chunks, Shape("prefill", *plan.prefill_bucket)))
        if decodes and plan.decode_bucket:
            passes.append((decodes, Shape("decode", *plan.decode_bucket)))
        return passes

    def _with_guesses(self, decodes: list[Span]) -> list[Span]:
        num_spare = self._runner.num_guessing_rows - len(decodes)
        if num_spare <= 0:
            return decodes
        shares = share_rows([span.seat.guess(num_spare) for span in decodes], num_spare)
        return [span._replace(guesses=share) for span, share in zip(decodes, shares, strict=True)]

    def _start(self, spans: list[Span], shape: Shape | None) -> PendingSamples:
        hidden = self._runner.run(build_batch(spans, self._block_tables), shape)
        # An accelerator is still computing while the host works out the masks.
        if compiling := {s.grammar for s, *_ in spans if s.grammar and not s.matcher}:
            wait(compiling, _GRAMMAR_WAIT_S)
        rows = build_sample_rows(spans, self.checkpoint.vocab_size)
        return self._runner.device.sample(hidden, self._runner.model.head, rows)
