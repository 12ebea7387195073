"""A worker that computes nothing, to replay traces and to time all that surrounds a model."""

from gaudi_serve.messages import FinishReason, SeatToken, StepPlan, StepResult, WorkerSpec


class IdleWorker:
    """Answers each request with one token over and over, up to its `max_tokens`."""

    def __init__(self, spec: WorkerSpec, token_id: int = 0) -> None:
        self.spec = spec
        self._token_id = token_id
        self._num_admitted = [0] * spec.max_num_seqs
        self._num_left = [0] * spec.max_num_seqs

    def step(self, plan: StepPlan) -> StepResult:
        for admission in plan.admissions:
            max_length = admission.num_prompt_tokens + admission.sampling.max_tokens
            num_tokens = self._num_admitted[admission.seat] = len(admission.token_ids)
            self._num_left[admission.seat] = min(max_length, self.spec.max_model_len) - num_tokens

        read = [c.seat for c in plan.chunks if c.start + c.num_tokens == self._num_admitted[c.seat]]
        tokens, num_left = [], self._num_left
        for seat in read + plan.decodes:
            if num_left[seat] > 0:
                num_left[seat] -= 1
                reason = None if num_left[seat] else FinishReason.LENGTH
                tokens.append(SeatToken(seat, self._token_id, None, reason))
        return StepResult(plan.number, tokens)
