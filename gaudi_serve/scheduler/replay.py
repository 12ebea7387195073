"""Runs a trace through the real scheduler, to see what a set of buckets would cost on a card."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from gaudi_serve.buckets.fit import fine_grid, fit_buckets
from gaudi_serve.buckets.shapes import Buckets, DecodeBucket, PrefillBucket, ShapeLimits
from gaudi_serve.messages import Request, Sampling, StepPlan, WorkerSpec
from gaudi_serve.scheduler.idle_worker import IdleWorker
from gaudi_serve.scheduler.scheduler import Scheduler
from gaudi_serve.scheduler.trace import TraceRow

_WORKER = "card"


@dataclass
class Replay:
    prefills: Counter[PrefillBucket] = field(default_factory=Counter)  # passes, by their bucket
    decodes: Counter[DecodeBucket] = field(default_factory=Counter)
    num_misses: int = 0  # passes in a shape that was not warmed up
    padding: dict[str, float] = field(default_factory=dict)

    @property
    def num_forwards(self) -> int:
        return self.prefills.total() + self.decodes.total()


def fit_to_trace(
    rows: Sequence[TraceRow], num_clients: int, limits: ShapeLimits, max_graphs: int
) -> Buckets:
    demand = replay(rows, num_clients, limits, fine_grid(limits))
    return fit_buckets(demand.prefills, demand.decodes, limits, max_graphs)


def replay(
    rows: Sequence[TraceRow], num_clients: int, limits: ShapeLimits, buckets: Buckets
) -> Replay:
    """A closed loop: a client sends the next row when its last has ended. No prefix is shared."""
    spec = WorkerSpec(fingerprint="", buckets=buckets, static_shapes=True, **limits._asdict())
    scheduler, worker, outcome = Scheduler(), IdleWorker(spec), Replay()
    scheduler.add_worker(_WORKER, spec)
    unsent = deque(enumerate(rows))
    plans: deque[StepPlan] = deque()
    while unsent or not scheduler.is_idle:
        while unsent and len(scheduler.roster.jobs) < num_clients:
            scheduler.submit(_request(*unsent.popleft()))
        while plan := scheduler.plan(_WORKER):
            plans.append(plan)
        plan = plans.popleft()
        scheduler.commit(_WORKER, worker.step(plan))
        scheduler.take_events()
        if plan.prefill_bucket:
            outcome.prefills[plan.prefill_bucket] += 1
        if plan.decode_bucket:
            outcome.decodes[plan.decode_bucket] += 1

    outcome.num_misses += sum(
        outcome.prefills[b] for b in outcome.prefills.keys() - buckets.prefill
    )
    outcome.num_misses += sum(outcome.decodes[b] for b in outcome.decodes.keys() - buckets.decode)
    outcome.padding = {kind: padding.fraction for kind, padding in scheduler.tally.padding.items()}
    return outcome


def _request(number: int, row: TraceRow) -> Request:
    name, length = str(number), row.num_prompt_tokens
    sampling = Sampling(max_tokens=row.num_generated_tokens, seed=0)
    return Request(name, [0] * length, length, sampling, cache_salt=name.encode())
