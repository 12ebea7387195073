"""An executor that computes nothing, for tests and benchmarks of all that surrounds it."""

from gaudi_serve.buckets.shapes import Buckets
from gaudi_serve.messages import FinishReason, SeatToken, StepResult, WorkerSpec


class NullExecutor:
    """The token at each position is the next of `token_ids`, round and round."""

    def __init__(self, token_ids, checkpoint=None, max_num_seqs=8, max_model_len=4096):
        self.checkpoint = checkpoint
        self.spec = WorkerSpec(
            fingerprint="null",
            num_blocks=max_num_seqs * max_model_len // 128,
            block_size=128,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=8192,
            buckets=Buckets((), ()),
            static_shapes=False,
        )
        self._token_ids = token_ids
        self._lengths = {}
        self._ends = {}

    def expected(self, num_prompt_tokens, num_tokens):
        positions = range(num_prompt_tokens, num_prompt_tokens + num_tokens)
        return [self._token_ids[position % len(self._token_ids)] for position in positions]

    def step(self, plan):
        lengths, ends, token_ids = self._lengths, self._ends, self._token_ids
        for admission in plan.admissions:
            lengths[admission.seat] = len(admission.token_ids)
            ends[admission.seat] = admission.num_prompt_tokens + admission.sampling.max_tokens
        prefilled = [c.seat for c in plan.chunks if c.start + c.num_tokens == lengths[c.seat]]
        tokens = []
        for seat in prefilled + plan.decodes:
            if (position := lengths[seat]) < ends[seat]:
                lengths[seat] += 1
                reason = FinishReason.LENGTH if position + 1 == ends[seat] else None
                tokens.append(SeatToken(seat, token_ids[position % len(token_ids)], None, reason))
        return StepResult(plan.number, tokens)

    def close(self):
        pass
