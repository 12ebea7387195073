"""Makes a worker's next plan."""

from collections.abc import Iterable

from gaudi_serve.messages import (
    MAX_PLANS_IN_FLIGHT,
    Admission,
    BlockGrant,
    Chunk,
    Event,
    Started,
    StepPlan,
)
from gaudi_serve.scheduler.passes import cut_decode, cut_prefill
from gaudi_serve.scheduler.roster import Roster
from gaudi_serve.scheduler.tally import Tally
from gaudi_serve.scheduler.worker import Flight, Seat, Worker


class Planner:
    def __init__(self, roster: Roster, tally: Tally, events: list[Event]) -> None:
        self._roster = roster
        self._tally = tally
        self._events = events

    def plan(self, worker: Worker, now: float) -> StepPlan | None:
        # A suspect shares not even a flight, so that the next death can only be its own.
        if len(worker.flights) >= (1 if worker.suspects else MAX_PLANS_IN_FLIGHT):
            return None
        rows, grants = self._grow_rows(worker)
        decode = cut_decode(worker, rows)
        prompts = _active(worker, worker.prefilling)
        prompts = (seat for seat in prompts if not worker.awaits_prefix(seat))
        prefill = cut_prefill(worker, prompts, len(decode.rows))
        if not (decode.rows or prefill.chunks):
            return None

        decodes = [seat.number for seat in decode.rows]
        plan = StepPlan(
            worker.num_plans, [], grants, prefill.chunks, decodes, prefill.bucket, decode.bucket
        )
        for seat in decode.rows:
            seat.num_planned += 1
        if len(decodes) < len(rows):  # those left out go first next time
            for number in decodes:
                worker.decoding[number] = worker.decoding.pop(number)
        for chunk in plan.chunks:
            self._take_chunk(worker, chunk, plan, now)

        if not worker.flights:
            worker.stall_watch.progress_at = now
        work = self._tally.count_plan(plan, decode.num_blocks, worker.spec)
        worker.flights.append(Flight(plan, worker.seats.copy(), work))
        worker.num_plans += 1
        return plan

    def _grow_rows(self, worker: Worker) -> tuple[list[Seat], list[BlockGrant]]:
        """The seats with a token to decode, each with a block to write it to."""
        size = worker.spec.block_size
        rows = [s for s in _active(worker, worker.decoding) if s.num_planned + 1 < s.max_length]
        growing = [seat for seat in rows if seat.num_planned == len(seat.block_ids) * size]
        num_seats = len(worker.seats)
        for seat in growing:
            self._roster.grow(seat)
        if len(worker.seats) < num_seats:
            rows = [seat for seat in rows if not seat.is_released]
        return rows, [BlockGrant(s.number, s.block_ids[-1:]) for s in growing if not s.is_released]

    def _take_chunk(self, worker: Worker, chunk: Chunk, plan: StepPlan, now: float) -> None:
        seat = worker.seats[chunk.seat]
        job, request = seat.job, seat.job.request
        if not seat.is_announced:
            seat.is_announced = True
            plan.admissions.append(
                Admission(
                    seat.number, job.token_ids[:], request.num_prompt_tokens, request.sampling
                )
            )
            plan.grants.append(BlockGrant(seat.number, seat.block_ids[:]))
        if job.started_at is None:
            job.started_at = now
            job.num_cached_tokens = min(chunk.start, request.num_prompt_tokens)
            self._tally.count_start(job)
            self._events.append(Started(job.id, job.num_cached_tokens))
        worker.advance_prefill(seat, chunk.num_tokens)


def _active(worker: Worker, seats: dict[int, Seat]) -> Iterable[Seat]:
    if worker.suspects:
        return [seat for seat in worker.suspects[:1] if seat.number in seats]
    return seats.values()
