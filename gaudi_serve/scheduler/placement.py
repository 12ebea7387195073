"""Where a job starts, and which one gives way when a worker runs out of blocks."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.worker import Seat, Worker

# A cached prefix must save this many tokens to be worth one more neighbour.
_TOKENS_PER_NEIGHBOUR = 128


class Offer(NamedTuple):
    cost: int  # tokens to prefill before the job's first one, plus the worker's load
    worker: Worker
    prefix: list[int]


def best_offer(job: Job, workers: Iterable[Worker]) -> Offer | None:
    offers = (_offer(job, worker) for worker in workers if worker.has_free_seat)
    return min(filter(None, offers), key=lambda offer: offer.cost, default=None)


def would_start_soon(worker: Worker, num_cached_tokens: int = 0) -> bool:
    """A job binds late: to the next step, or to a wait no longer than its cached prefix saves."""
    return worker.backlog < worker.spec.max_num_batched_tokens + num_cached_tokens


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
    num_tokens = worker.backlog + len(job.token_ids) - num_cached_tokens
    return Offer(num_tokens + _TOKENS_PER_NEIGHBOUR * len(worker.seats), worker, prefix)
