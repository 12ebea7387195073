"""The scheduler's state in figures, for autoscaling and the status page."""

from dataclasses import dataclass
from typing import Any

from gaudi_serve.scheduler.roster import Roster
from gaudi_serve.scheduler.tally import Histogram, Tally
from gaudi_serve.scheduler.worker import Worker


@dataclass(frozen=True)
class Load:
    num_workers: int  # that are ready
    num_running: int
    num_waiting: int
    queue_wait_s: float  # of the request that has waited longest
    kv_cache_usage: float  # 0 to 1, without blocks that only cache a prefix
    demand: float  # how many workers all requests would fill, by seats or by blocks


def load(roster: Roster, now: float) -> Load:
    workers, queue = roster.workers.values(), roster.queue
    num_blocks = sum(worker.pool.num_blocks for worker in workers)
    num_used = sum(worker.pool.num_used for worker in workers)
    demand = float(bool(roster.jobs))
    if workers:
        num_seats = sum(worker.spec.max_num_seqs for worker in workers)
        block_size = min(worker.spec.block_size for worker in workers)
        num_wanted = num_used + queue.num_tokens / block_size
        demand = len(workers) * max(len(roster.jobs) / num_seats, num_wanted / num_blocks)
    return Load(
        num_workers=len(roster.ready_workers),
        num_running=len(roster.seats),
        num_waiting=len(queue),
        queue_wait_s=queue.longest_wait_s(now),
        kv_cache_usage=num_used / max(num_blocks, 1),
        demand=demand,
    )


def status(roster: Roster, tally: Tally, now: float) -> dict[str, Any]:
    return {
        "workers": {worker.id: _worker_status(worker) for worker in roster.workers.values()},
        "queue": {
            "running": len(roster.seats),
            "waiting": len(roster.queue),
            "waiting_tokens": roster.queue.num_tokens,
            "wait_s": roster.queue.longest_wait_s(now),
        },
        "requests": {
            **{reason.value: total for reason, total in tally.endings.items()},
            "rejected": sum(tally.rejections.values()),
            "preemptions": tally.num_preemptions,
            "failovers": tally.num_failovers,
        },
        "tokens": {
            "prompt": tally.num_prompt_tokens,
            "cached": tally.num_prefix_hits,
            "generated": tally.num_generated_tokens,
        },
        "latency": {
            "first_token_s": _latency(tally.first_token_s),
            "inter_token_s": _latency(tally.next_token_s),
        },
        "padding": {kind: padding.fraction for kind, padding in tally.padding.items()},
        "compiles_after_warmup": tally.num_compiles,
    }


def _worker_status(worker: Worker) -> dict[str, Any]:
    return {
        "state": "draining" if worker.is_draining else "ready",
        "running": len(worker.seats),
        "kv_cache_usage": worker.pool.num_used / worker.pool.num_blocks,
        "kv_cache_tokens": worker.pool.num_blocks * worker.spec.block_size,
        "steps": worker.num_plans - len(worker.flights),
    }


def _latency(histogram: Histogram) -> dict[str, float | None]:
    """Totals since the start, and percentiles of the latest values."""
    recent = sorted(histogram.recent)
    percentiles = {f"p{p}": recent[len(recent) * p // 100] if recent else None for p in (50, 95)}
    return {"count": sum(histogram.counts), "sum": histogram.sum, **percentiles}
