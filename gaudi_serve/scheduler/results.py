"""Turns what becomes of a worker's plans, a result or a death, into events for the frontends."""

from gaudi_serve.messages import (
    Chunk,
    Event,
    Failed,
    Fault,
    FinishReason,
    PromptRead,
    PromptScored,
    SeatToken,
    StepResult,
    Token,
)
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.roster import Roster
from gaudi_serve.scheduler.tally import Tally
from gaudi_serve.scheduler.worker import Seat, Worker


class Results:
    def __init__(self, roster: Roster, tally: Tally, events: list[Event]) -> None:
        self._roster = roster
        self._tally = tally
        self._events = events

    def commit(self, worker: Worker, result: StepResult, now: float) -> None:
        plan, seats, work = worker.flights.popleft()
        worker.stall_watch.finish_step(work, now)
        self._tally.count_result(plan, result)

        for failure in result.failures:
            self._fail_seat(seats[failure.seat], failure.message, now)
        for scores in result.scores:
            if not (seat := seats[scores.seat]).is_released:
                self._events.append(PromptScored(seat.job.id, scores.position, scores.logprobs))
        for number in result.deferred:
            self._roster.requeue(seats[number])
        for chunk in plan.chunks:
            if not (seat := seats[chunk.seat]).is_released:
                self._take_chunk(seat, chunk, now)
        self._take_tokens(worker, seats, result.tokens, now)
        if worker.suspects:
            worker.suspects = [seat for seat in worker.suspects if seat.job.runs_alone]

    def lose(self, worker: Worker, now: float) -> None:
        """Requeue a lost worker's jobs. Its death counts against those in an unfinished plan."""
        involved = {
            seats[number]: None
            for plan, seats, _ in worker.flights
            for number in (*plan.decodes, *(chunk.seat for chunk in plan.chunks))
        }
        for seat in involved:
            if not seat.is_released:
                seat.job.count_death(seat.num_planned)
        jobs = [seat.job for seat in worker.seats.values()]
        self._roster.evacuate(worker)
        for job in jobs:
            if job.is_fatal:
                message = f"{job.num_deaths} workers died while they ran this request."
                self.fail(job, Fault.INTERNAL, message, now)
            else:
                self._tally.num_failovers += 1

    def finish(self, job: Job, reason: FinishReason, now: float) -> None:
        self._roster.remove(job)
        self._tally.count_end(job, reason, now)

    def fail(self, job: Job, fault: Fault, message: str, now: float) -> None:
        self.finish(job, FinishReason.ERROR, now)
        self._tally.failures[fault] += 1
        self._events.append(Failed(job.id, fault, message))

    def _fail_seat(self, seat: Seat, message: str, now: float) -> None:
        for reader in seat.worker.condemn(seat):
            self._roster.requeue(reader)
        if not seat.is_released:
            self.fail(seat.job, Fault.INTERNAL, message, now)

    def _take_chunk(self, seat: Seat, chunk: Chunk, now: float) -> None:
        job, end = seat.job, chunk.start + chunk.num_tokens
        job.reach(end)
        if end == seat.num_admitted and not job.request.sampling.max_tokens:
            self._events.append(PromptRead(job.id))
            self._tally.count_first_token(job, now)
            self.finish(job, FinishReason.LENGTH, now)

    def _take_tokens(
        self, worker: Worker, seats: dict[int, Seat], tokens: list[SeatToken], now: float
    ) -> None:
        """The one loop that runs for every generated token."""
        block_size, emit = worker.spec.block_size, self._events.append
        previous_times = []
        num_events = len(self._events)
        previous_seat = None
        for token in tokens:
            seat = seats[token.seat]
            if seat.is_released:
                continue
            if seat is previous_seat:  # the token before was guessed, so its KV is there too
                seat.num_planned += 1
                self._tally.num_right_guesses += 1
            previous_seat, job = seat, seat.job
            position = len(job.token_ids)
            job.token_ids.append(token.token_id)
            emit(Token(job.id, position, token.token_id, token.logprobs, token.finish_reason))

            if job.last_token_at is None:
                self._tally.count_first_token(job, now)
            else:
                previous_times.append(job.last_token_at)
            job.last_token_at = now
            if job.num_deaths:
                job.reach(position)
            if not position % block_size:
                worker.index_generated(seat, position // block_size - 1)

            if token.finish_reason:
                self.finish(job, token.finish_reason, now)
            elif position + 1 >= seat.max_length:  # it goes on with LongRoPE's long rotation
                self._roster.requeue(seat)
        self._tally.count_tokens(len(self._events) - num_events, previous_times, now)
