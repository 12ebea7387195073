"""The scheduler's face to its hosts. It does no I/O, and is used from one thread.

scheduler.submit(request)
plan = scheduler.plan(worker_id)
scheduler.commit(worker_id, executor.step(plan))
events = scheduler.take_events()
"""

import time
from collections.abc import Callable, Sequence
from itertools import count
from math import ceil
from typing import Any

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.messages import (
    Event,
    Failed,
    Fault,
    FinishReason,
    Queued,
    Request,
    StepPlan,
    StepResult,
    WorkerSpec,
)
from gaudi_serve.scheduler import reports
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.metrics import Exporter
from gaudi_serve.scheduler.planner import Planner
from gaudi_serve.scheduler.results import Results
from gaudi_serve.scheduler.roster import Roster
from gaudi_serve.scheduler.tally import Tally
from gaudi_serve.scheduler.trace import format_trace
from gaudi_serve.scheduler.worker import Worker

_MAX_RETRY_AFTER_S = 60


class ProtocolError(ValueError):
    """A worker answered a plan that was not its next."""


class Scheduler:
    def __init__(
        self,
        settings: QueueSettings | None = None,
        *,
        model_name: str = "",
        adapter_names: Sequence[str] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without `settings`, as for an offline job, the queue has no bound and no timeouts."""
        self._settings = settings
        self._clock = clock
        self._arrivals = count()
        self._last_worker_left_at = clock()
        self._events: list[Event] = []
        self._first_events: dict[str, int] = {}  # where each new request's begin among them
        self.tally = Tally()
        self.roster = Roster(self.tally, clock)
        self._planner = Planner(self.roster, self.tally, self._events)
        self._results = Results(self.roster, self.tally, self._events)
        self._exporter = Exporter(self.roster, self.tally, clock, model_name, adapter_names)

    # Requests

    def submit(self, request: Request) -> None:
        """Answers with `Queued` or `Failed`. A request that is submitted again starts over."""
        if earlier := self.roster.jobs.get(request.id):
            self.roster.remove(earlier)
        self._first_events[request.id] = len(self._events)
        job = Job(request, next(self._arrivals), self._clock())
        self.roster.add(job)
        was_accepted = request.was_queued or job.is_resumed or earlier
        limits = None if was_accepted else self._settings
        if limits and (limit := self.roster.queue.exceeded_limit(job, limits)):
            self._refuse(job, limit)
        else:
            self._events.append(Queued(job.id))

    def abort(self, request_id: str, reason: FinishReason = FinishReason.ABORT) -> None:
        if job := self.roster.jobs.get(request_id):
            self._results.finish(job, reason, self._clock())

    def take_events(self) -> list[Event]:
        events = self._events[:]
        if firsts := self._first_events:
            # Tokens from before a request was submitted again could leave a gap at its frontend.
            events = [
                event for i, event in enumerate(events) if i >= firsts.get(event.request_id, 0)
            ]
            firsts.clear()
        self._events.clear()
        return events

    # Steps

    def plan(self, worker_id: str) -> StepPlan | None:
        """The worker's next step, unless it has nothing to do or enough plans in flight."""
        self.roster.dispatch()
        return self._planner.plan(self.roster.workers[worker_id], self._clock())

    def plan_all(self) -> list[tuple[str, StepPlan]]:
        """Every plan that can be sent now, with its worker's id."""
        plans: list[tuple[str, StepPlan]] = []
        while True:
            self.roster.dispatch()
            now, num_plans = self._clock(), len(plans)
            for worker in self.roster.workers.values():
                if plan := self._planner.plan(worker, now):
                    plans.append((worker.id, plan))
            if len(plans) == num_plans:
                return plans

    def commit(self, worker_id: str, result: StepResult) -> None:
        """Take the result of a worker's oldest plan. A removed worker's results are ignored."""
        worker = self.roster.workers.get(worker_id)
        if worker is None:
            return
        if not worker.flights or worker.flights[0].plan.number != result.number:
            raise ProtocolError(f"worker {worker_id} answered plan {result.number} out of turn")
        self._results.commit(worker, result, self._clock())

    # Workers

    def add_worker(self, worker_id: str, spec: WorkerSpec) -> None:
        """Its plans are numbered from 0, and nothing in its cache is taken on trust."""
        self.remove_worker(worker_id)
        self.roster.workers[worker_id] = Worker(worker_id, spec)
        self.tally.count_worker(spec)
        self._move_from_draining()

    def drain_worker(self, worker_id: str) -> None:
        """Move its requests as soon as another worker is ready. Until then it serves on."""
        if worker := self.roster.workers.get(worker_id):
            self._note_leaving(worker)
            worker.is_draining = True
            self._move_from_draining()

    def is_drained(self, worker_id: str) -> bool:
        worker = self.roster.workers.get(worker_id)
        if worker is None:
            return True
        self.roster.dispatch()  # waiting requests may have no other worker to go to
        return not (worker.seats or worker.flights)

    def remove_worker(self, worker_id: str) -> None:
        """The worker is gone. Its requests go on elsewhere, but for one that keeps killing them."""
        if worker := self.roster.workers.pop(worker_id, None):
            self._note_leaving(worker)
            self._results.lose(worker, self._clock())

    def tick(self) -> list[str]:
        """Apply the timeouts. Returns the workers that stalled, which have been removed."""
        if self._settings is None:
            return []
        now, timeout_s = self._clock(), self._settings.stall_timeout_s
        stalled = [
            worker.id
            for worker in self.roster.workers.values()
            if worker.flights
            and worker.stall_watch.is_overdue(worker.flights[0].work, now, timeout_s)
        ]
        self.tally.num_stalls += len(stalled)
        for worker_id in stalled:
            self.remove_worker(worker_id)
        if not self.is_ready:
            self._fail_stranded(now, self._settings.worker_wait_timeout_s)
        return stalled

    # Reports

    @property
    def is_ready(self) -> bool:
        return bool(self.roster.ready_workers)

    @property
    def is_idle(self) -> bool:
        return not self.roster.jobs

    def load(self) -> reports.Load:
        return reports.load(self.roster, self._clock())

    def status(self) -> dict[str, Any]:
        return reports.status(self.roster, self.tally, self._clock())

    def metrics(self) -> bytes:
        """The whole cluster's series, in Prometheus's text format."""
        return self._exporter.exposition()

    def trace(self) -> str:
        """The lengths of recent requests, as CSV."""
        return format_trace(self.tally.recent_requests, time.time() - self._clock())

    def count_dropped_messages(self, n: int = 1) -> None:
        self.tally.num_dropped_messages += n

    def _refuse(self, job: Job, limit: str) -> None:
        self.roster.remove(job)
        self.tally.rejections[limit] += 1
        wait_s = ceil(self.roster.queue.longest_wait_s(job.arrived_at))
        message = f"The server's queue is full ({limit}). Try again later."
        retry_after_s = min(max(wait_s, 1), _MAX_RETRY_AFTER_S)
        self._events.append(Failed(job.id, Fault.OVERLOADED, message, retry_after_s))

    def _note_leaving(self, worker: Worker) -> None:
        if not worker.is_draining:
            self._last_worker_left_at = self._clock()

    def _move_from_draining(self) -> None:
        if self.is_ready:
            for worker in self.roster.workers.values():
                if worker.is_draining:
                    self.roster.evacuate(worker)

    def _fail_stranded(self, now: float, timeout_s: float) -> None:
        message = f"No worker has been ready for {timeout_s:g} s."
        for job, since in list(self.roster.queue.waiting_since.items()):
            if now - max(since, self._last_worker_left_at) >= timeout_s:
                self._results.fail(job, Fault.UNAVAILABLE, message, now)
