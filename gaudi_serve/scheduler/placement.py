"""Where a job starts, and which one gives way when a worker runs out of blocks."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.worker import Seat, Worker

# A cached prefix must save this many tokens to be worth one more neighbour.
_TOKENS_PER_NEIGHBOUR = 128
# For each token that it saves, a job waits behind this many. Waiting delays only the job itself,
# while computing the prefix again delays everyone, and pushes other prefixes out.
_PATIENCE = 4


class Offer(NamedTuple):
    cost: int  # in tokens: the job's own, and what the worker already has
    worker: Worker
    prefix: list[int]


def best_offer(job: Job, workers: Iterable[Worker]) -> Offer | None:
    offers = (_offer(job, worker) for worker in workers if worker.has_free_seat)
    return min(filter(None, offers), key=lambda offer: offer.cost, default=None)


def would_start_soon(worker: Worker, num_cached_tokens: int = 0) -> bool:
    """A job binds late: to the next step, or to a wait that its cached prefix is worth."""
    return worker.backlog < worker.spec.max_num_batched_tokens + _PATIENCE * num_cached_tokens


def choose_victim(seats: Iterable[Seat]) -> Seat:
    """The last job in line of the tenant with the most seats."""
    tenants = {seat: (seat.job.request.account, seat.job.request.user) for seat in seats}
    by_account = Counter(account for account, _ in tenants.values())
    by_user = Counter(tenants.values())
    return max(tenants, key=lambda s: (by_account[tenants[s][0]], by_user[tenants[s]], s.job.rank))


def _offer(job: Job, worker: Worker) -> Offer | None:
    prefix = worker.find_prefix(job)
    num_cached_tokens = len(prefix) * worker.spec.block_size
    if not (would_start_soon(worker, num_cached_tokens) and worker.has_blocks(job, prefix)):
        return None
    num_tokens = worker.backlog // _PATIENCE + len(job.token_ids) - num_cached_tokens
    return Offer(num_tokens + _TOKENS_PER_NEIGHBOUR * len(worker.seats), worker, prefix)
