"""Where every job is: waiting in the queue, or in a seat of a worker."""

from collections.abc import Callable

from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.placement import best_offer, choose_victim, would_start_soon
from gaudi_serve.scheduler.queue import FairQueue
from gaudi_serve.scheduler.tally import Tally
from gaudi_serve.scheduler.worker import Seat, Worker


class Roster:
    """Every move of a job goes through here, which keeps the queue and the workers in step."""

    def __init__(self, tally: Tally, clock: Callable[[], float]) -> None:
        self.jobs: dict[str, Job] = {}
        self.queue = FairQueue()
        self.seats: dict[Job, Seat] = {}
        self.workers: dict[str, Worker] = {}
        self._tally = tally
        self._clock = clock

    @property
    def ready_workers(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if not worker.is_draining]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        self.queue.add(job, job.arrived_at)

    def remove(self, job: Job) -> None:
        del self.jobs[job.id]
        self.queue.remove(job)
        if seat := self.seats.pop(job, None):
            for orphan in seat.worker.release(seat):
                self._put_back(orphan.job)

    def requeue(self, seat: Seat) -> None:
        """End an attempt. The job starts again from its tokens, wherever there is room."""
        if not seat.is_released:
            for released in (seat, *seat.worker.release(seat)):
                self._put_back(released.job)

    def evacuate(self, worker: Worker) -> None:
        for seat in reversed(list(worker.seats.values())):
            self.requeue(seat)

    def dispatch(self) -> None:
        """Seat jobs in the queue's order. None overtakes the first, so a long one never starves."""
        if not self.queue:
            return
        workers = self.ready_workers or self.workers.values()  # a draining one is the last resort
        while self.queue:
            job = self.queue.first()
            if offer := best_offer(job, workers):
                self._seat(job, offer.worker, offer.prefix)
            elif not self._displace_rival(job):
                return

    def grow(self, seat: Seat) -> None:
        """Give a seat one more block, by preemption if need be, which may fall on itself."""
        worker = seat.worker
        while not worker.pool.num_free and not seat.is_released:
            self._preempt(choose_victim(worker.seats.values()))
        if not seat.is_released:
            seat.block_ids.append(worker.pool.allocate())
            self.queue.charge(seat.job, worker.spec.block_size)

    def _seat(self, job: Job, worker: Worker, prefix: list[int]) -> None:
        self.queue.start(job)
        self.seats[job] = worker.seat(job, prefix)
        if job.started_at is None:  # a tenant does not pay for a second attempt
            self.queue.charge(job, len(job.token_ids) - len(prefix) * worker.spec.block_size)

    def _displace_rival(self, job: Job) -> bool:
        """Without this, a tenant that holds every seat keeps others out for a whole answer."""
        rival = self.queue.rival(job)
        if rival is None:
            return False
        seat = self.seats[rival]
        if not would_start_soon(seat.worker):
            return False
        self._preempt(seat)
        return True

    def _preempt(self, seat: Seat) -> None:
        self._tally.num_preemptions += seat.is_announced
        self.requeue(seat)

    def _put_back(self, job: Job) -> None:
        del self.seats[job]
        self.queue.put_back(job, self._clock())
