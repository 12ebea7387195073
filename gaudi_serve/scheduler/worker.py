"""The scheduler's books of one worker: its seats, its blocks and its plans in flight."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import NamedTuple

from gaudi_serve.buckets.table import BucketTable
from gaudi_serve.messages import StepPlan, WorkerSpec
from gaudi_serve.scheduler.blocks import BlockPool
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.stalls import StallWatch


class Seat:
    """One attempt to run a job. Whatever arrives for it after its release is dropped."""

    def __init__(self, job: Job, worker: Worker, number: int, prefix: list[int]) -> None:
        self.job = job
        self.worker = worker
        self.number = number
        self.block_ids = list(prefix)
        self.num_shared_blocks = len(prefix)
        self.num_admitted = len(job.token_ids)  # tokens to prefill, the shared ones included
        self.num_planned = len(prefix) * worker.spec.block_size  # tokens with KV once all plans ran
        self.is_long = worker.is_long(job)
        self.is_announced = False  # a plan has carried its admission
        self.is_released = False

        request, spec = job.request, worker.spec
        self.max_length = min(
            request.num_prompt_tokens + request.sampling.max_tokens, spec.max_model_len
        )
        if spec.long_context_start is not None and not self.is_long:
            self.max_length = min(self.max_length, spec.long_context_start + 1)


class Flight(NamedTuple):
    """A plan whose result has not come back."""

    plan: StepPlan
    seats: dict[int, Seat]  # as they were when it was made
    work: int


class Worker:
    def __init__(self, worker_id: str, spec: WorkerSpec) -> None:
        self.id = worker_id
        self.spec = spec
        self.is_draining = False
        self.pool = BlockPool(spec.num_blocks)
        self.prefill_buckets = BucketTable(spec.buckets.prefill, spec.block_size)
        self.decode_buckets = BucketTable(spec.buckets.decode, spec.block_size)

        self.seats: dict[int, Seat] = {}
        self.prefilling: dict[int, Seat] = {}  # oldest first
        self.decoding: dict[int, Seat] = {}  # whose turn is next, first
        self.suspects: list[Seat] = []  # the first runs alone, while all other seats pause
        self.backlog = 0  # tokens to prefill that no plan has taken yet
        # A prompt's blocks are indexed as soon as it is seated, so that requests that arrive
        # together compute their common prefix once. These are the ones that no plan has filled.
        self.unwritten: set[int] = set()

        self.flights: deque[Flight] = deque()
        self.num_plans = 0
        self.stall_watch = StallWatch()
        self._free_numbers = list(reversed(range(spec.max_num_seqs)))

    def is_long(self, job: Job) -> bool:
        start = self.spec.long_context_start
        return start is not None and len(job.token_ids) > start

    def find_prefix(self, job: Job) -> list[int]:
        if not job.may_skip_prefix:
            return []
        hashes = job.block_hashes(self.spec.block_size, self.is_long(job))
        # The last token is always computed, because sampling needs its logits.
        return self.pool.find_prefix(
            islice(hashes, (len(job.token_ids) - 1) // self.spec.block_size)
        )

    @property
    def has_free_seat(self) -> bool:
        return bool(self._free_numbers)

    def has_blocks(self, job: Job, prefix: list[int]) -> bool:
        """Whether the job fits and leaves a block for each running one to grow into."""
        num_spare = self.pool.num_free - len(self.seats) - self._num_blocks(job) + len(prefix)
        return num_spare >= len(prefix) or num_spare >= self.pool.count_idle(prefix)

    def seat(self, job: Job, prefix: list[int]) -> Seat:
        seat = Seat(job, self, self._free_numbers.pop(), prefix)
        self.pool.share(prefix)
        own = [self.pool.allocate() for _ in range(self._num_blocks(job) - len(prefix))]
        seat.block_ids += own
        hashes = job.block_hashes(self.spec.block_size, seat.is_long)[len(prefix) :]
        for block_id, block_hash in zip(own, hashes, strict=False):  # the last may not be full
            self.pool.index(block_id, block_hash)
            self.unwritten.add(block_id)

        self.seats[seat.number] = self.prefilling[seat.number] = seat
        self.backlog += seat.num_admitted - seat.num_planned
        if job.runs_alone:
            self.suspects.append(seat)
        return seat

    def awaits_prefix(self, seat: Seat) -> bool:
        """Whether a neighbour has yet to compute blocks that the seat shares."""
        shared = islice(seat.block_ids, seat.num_shared_blocks)
        return not seat.is_announced and not self.unwritten.isdisjoint(shared)

    def advance_prefill(self, seat: Seat, num_tokens: int) -> None:
        size, start = self.spec.block_size, seat.num_planned
        seat.num_planned += num_tokens
        self.backlog -= num_tokens
        self.unwritten.difference_update(seat.block_ids[start // size : seat.num_planned // size])
        if seat.num_planned == seat.num_admitted:
            self.decoding[seat.number] = self.prefilling.pop(seat.number)

    def index_generated(self, seat: Seat, block: int) -> None:
        hashes = seat.job.block_hashes(self.spec.block_size, seat.is_long)
        self.pool.index(seat.block_ids[block], hashes[block])

    def release(self, seat: Seat) -> list[Seat]:
        """Free a seat. Returns the other seats that had to go, since they counted on its prompt."""
        orphans = []
        abandoned = self._vacate(seat)
        if abandoned:
            for other in list(self.prefilling.values()):
                if not abandoned.isdisjoint(other.block_ids):
                    orphans.append(other)
                    abandoned |= self._vacate(other)
        return orphans

    def condemn(self, failed: Seat) -> list[Seat]:
        """Trust no block of a failed seat. Returns the seats that read one that it wrote."""
        self.pool.unindex(failed.block_ids)
        tainted = set(failed.block_ids[failed.num_shared_blocks :])
        # Sharers were seated after the writer, which is the order of these dictionaries.
        later = [seat for flight in self.flights for seat in flight.seats.values()]
        readers = []
        for seat in dict.fromkeys([*later, *self.seats.values()]):
            if seat is not failed and not tainted.isdisjoint(
                seat.block_ids[: seat.num_shared_blocks]
            ):
                written = seat.block_ids[seat.num_shared_blocks :]
                self.pool.unindex(written)
                tainted.update(written)
                readers.append(seat)
        return readers

    def _vacate(self, seat: Seat) -> set[int]:
        """Returns the indexed blocks that the seat leaves unwritten."""
        seat.is_released = True
        del self.seats[seat.number]
        self._free_numbers.append(seat.number)
        if seat in self.suspects:
            self.suspects.remove(seat)

        abandoned: set[int] = set()
        if self.decoding.pop(seat.number, None) is None:
            del self.prefilling[seat.number]
            self.backlog -= seat.num_admitted - seat.num_planned
            abandoned = self.unwritten.intersection(seat.block_ids[seat.num_shared_blocks :])
            self.unwritten -= abandoned
            self.pool.unindex(abandoned)
        self.pool.release(seat.block_ids)
        return abandoned

    def _num_blocks(self, job: Job) -> int:
        return -(-len(job.token_ids) // self.spec.block_size)
