"""Running totals, as plain numbers so that they cost next to nothing per token."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket
from gaudi_serve.messages import Fault, FinishReason, StepPlan, StepResult, WorkerSpec
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.trace import TraceRow

# vLLM's bounds, so that its dashboards read the same, and finer ones where ours start lower.
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_NEXT_TOKEN_S = (
    *(0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_S = (
    *(0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_REQUEST_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))

_NUM_RECENT_REQUESTS = 50_000
_PAIRS_PER_TOKEN = 1024  # attention that takes a small model about as long as one token's weights
UNPADDED = "unpadded"


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        self.recent: deque[float] = deque(maxlen=256)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times
        self.recent.append(value)


@dataclass
class Padding:
    real: int = 0
    paid: int = 0

    def add(self, real: int, paid: int) -> None:
        self.real += real
        self.paid += paid

    @property
    def fraction(self) -> float:
        return self.paid / self.real - 1 if self.real else 0.0


class Tally:
    def __init__(self) -> None:
        self.num_prompt_tokens = 0
        self.num_generated_tokens = 0
        self.num_prefix_queries = 0
        self.num_prefix_hits = 0
        self.num_preemptions = 0
        self.num_guessed_tokens = 0
        self.num_right_guesses = 0
        self.num_steps = 0
        self.num_compiles = 0
        self.num_cpu_fallbacks = 0
        self.num_failovers = 0
        self.num_stalls = 0
        self.num_dropped_messages = 0
        self.endings = dict.fromkeys(FinishReason, 0)
        self.failures = dict.fromkeys((Fault.UNAVAILABLE, Fault.INTERNAL), 0)
        self.rejections = dict.fromkeys(("max_num_queued_reqs", "max_num_queued_tokens"), 0)

        self.padding = {"token": Padding(), "block": Padding(), "attention": Padding()}
        self.prefills: Counter[PrefillBucket | str] = Counter({UNPADDED: 0})
        self.decodes: Counter[DecodeBucket | str] = Counter({UNPADDED: 0})

        self.first_token_s = Histogram(_FIRST_TOKEN_S)
        self.next_token_s = Histogram(_NEXT_TOKEN_S)
        self.mean_next_token_s = Histogram(_NEXT_TOKEN_S)
        self.request_s = Histogram(_REQUEST_S)
        self.queue_s = Histogram(_REQUEST_S)
        self.prefill_s = Histogram(_REQUEST_S)
        self.decode_s = Histogram(_REQUEST_S)
        self.prompt_tokens = Histogram(_REQUEST_TOKENS)
        self.generated_tokens = Histogram(_REQUEST_TOKENS)
        self.step_tokens = Histogram(_STEP_TOKENS)
        self.recent_requests: deque[tuple[float, TraceRow]] = deque(maxlen=_NUM_RECENT_REQUESTS)

    def count_worker(self, spec: WorkerSpec) -> None:
        if spec.static_shapes:
            self.prefills.update(dict.fromkeys(spec.buckets.prefill, 0))
            self.decodes.update(dict.fromkeys(spec.buckets.decode, 0))

    def count_plan(self, plan: StepPlan, num_decode_blocks: int, spec: WorkerSpec) -> int:
        """Returns the plan's work, in tokens."""
        pads, num_tokens, num_pairs = spec.static_shapes, 0, 0
        if prefill := plan.prefill_bucket:
            real = sum(c.num_tokens * (2 * c.start + c.num_tokens + 1) // 2 for c in plan.chunks)
            num_tokens = prefill.num_tokens
            num_keys = num_tokens + prefill.num_context_blocks * spec.block_size
            num_pairs = num_tokens * num_keys if pads else real
            self.padding["attention"].add(real, num_pairs)
            self.padding["token"].add(sum(c.num_tokens for c in plan.chunks), num_tokens)
            self.prefills[prefill if pads else UNPADDED] += 1
        if decode := plan.decode_bucket:
            num_tokens += decode.num_rows
            num_pairs += decode.num_blocks * spec.block_size
            self.padding["block"].add(num_decode_blocks, decode.num_blocks)
            self.padding["token"].add(len(plan.decodes), decode.num_rows)
            self.decodes[decode if pads else UNPADDED] += 1
        return num_tokens + num_pairs // _PAIRS_PER_TOKEN

    def count_result(self, plan: StepPlan, result: StepResult) -> None:
        self.num_steps += 1
        self.num_guessed_tokens += result.num_guessed_tokens
        self.num_compiles += result.num_compiles
        self.num_cpu_fallbacks += result.num_cpu_fallbacks
        self.step_tokens.observe(len(plan.decodes) + sum([c.num_tokens for c in plan.chunks]))

    def count_start(self, job: Job) -> None:
        if not job.is_resumed:
            self.num_prefix_queries += job.request.num_prompt_tokens
            self.num_prefix_hits += job.num_cached_tokens

    def count_first_token(self, job: Job, now: float) -> None:
        job.first_token_at = now
        if not job.is_resumed:
            self.num_prompt_tokens += job.request.num_prompt_tokens
            self.first_token_s.observe(now - job.arrived_at)

    def count_tokens(self, num_tokens: int, previous_times: list[float], now: float) -> None:
        """`previous_times` has the time of the token before, for each that is not a first."""
        self.num_generated_tokens += num_tokens
        for previous, times in Counter(previous_times).items():
            self.next_token_s.observe(now - previous, times)

    def count_end(self, job: Job, reason: FinishReason, now: float) -> None:
        self.endings[reason] += 1
        self.prompt_tokens.observe(job.request.num_prompt_tokens)
        self.generated_tokens.observe(job.num_generated)
        if job.first_token_at is not None:
            row = TraceRow(job.request.num_prompt_tokens, job.num_generated)
            self.recent_requests.append((job.arrived_at, row))
        if not job.is_resumed:  # its times began under another scheduler
            self._count_times(job, now)

    def _count_times(self, job: Job, now: float) -> None:
        self.request_s.observe(now - job.arrived_at)
        self.queue_s.observe((now if job.started_at is None else job.started_at) - job.arrived_at)
        if job.started_at is None or job.first_token_at is None or job.last_token_at is None:
            return
        decode_s = job.last_token_at - job.first_token_at
        self.prefill_s.observe(job.first_token_at - job.started_at)
        self.decode_s.observe(decode_s)
        if job.num_generated > 1:
            self.mean_next_token_s.observe(decode_s / (job.num_generated - 1))
