"""Prefix hits and waiting times of the scheduler's placement, against round-robin. No model runs.

    python benchmarks/placement.py conversation_trace.jsonl

The trace is Mooncake's (Qin et al., FAST 2025; github.com/kvcache-ai/Mooncake). Time is simulated,
so the figures do not depend on the machine.
"""

import argparse
import json
from collections import deque
from heapq import heappop, heappush
from pathlib import Path
from statistics import quantiles

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.messages import Request, Sampling, Started, Token, WorkerSpec
from gaudi_serve.scheduler import Scheduler
from gaudi_serve.scheduler.blocks import BlockPool
from gaudi_serve.scheduler.idle_worker import IdleWorker

BLOCK_SIZE = 512  # the trace's
NUM_WORKERS = 8
LIMITS = ShapeLimits(BLOCK_SIZE, 500_000 // BLOCK_SIZE, 131_072, 128, 2048)
SPEC = WorkerSpec(
    fingerprint="",
    buckets=build_buckets(BucketSettings(), LIMITS),
    static_shapes=True,
    **LIMITS._asdict(),
)


def to_request(number, row):
    token_ids = []
    for hash_id in row["hash_ids"]:
        token_ids += [hash_id] * BLOCK_SIZE
    del token_ids[row["input_length"] :]
    return Request(str(number), token_ids, len(token_ids), Sampling(row["output_length"], seed=0))


class Cluster:
    """Workers whose steps take as long as the scheduler's own model of a pass says."""

    def __init__(self, num_workers, token_s):
        self.now = 0.0
        self.token_s = token_s
        self.scheduler = Scheduler(clock=lambda: self.now)
        self.workers = {str(i): IdleWorker(SPEC) for i in range(num_workers)}
        self.free_at = dict.fromkeys(self.workers, 0.0)
        self.steps = []
        self.arrivals, self.first_token_s, self.num_hits = {}, [], 0
        for name in self.workers:
            self.scheduler.add_worker(name, SPEC)

    def run(self, rows):
        unsent = deque(enumerate(rows))
        while unsent or self.steps:
            next_arrival = unsent[0][1]["timestamp"] / 1000 if unsent else float("inf")
            if self.steps and self.steps[0][0] <= next_arrival:
                self.now, name, plan = heappop(self.steps)
                self.scheduler.commit(name, self.workers[name].step(plan))
            else:
                request = to_request(*unsent.popleft())
                self.now = self.arrivals[request.id] = next_arrival
                self.scheduler.submit(request)
            self.send_plans()
            self.read_events()
        return self

    def send_plans(self):
        for name, plan in self.scheduler.plan_all():
            books = self.scheduler.roster.workers[name]
            cost = books.prefill_buckets.cost(*plan.prefill_bucket) if plan.chunks else 0
            cost += books.decode_buckets.cost(*plan.decode_bucket) if plan.decodes else 0
            self.free_at[name] = max(self.free_at[name], self.now) + cost * self.token_s
            heappush(self.steps, (self.free_at[name], name, plan))

    def read_events(self):
        for event in self.scheduler.take_events():
            if isinstance(event, Token) and event.request_id in self.arrivals:
                self.first_token_s.append(self.now - self.arrivals.pop(event.request_id))
            elif isinstance(event, Started):
                self.num_hits += event.num_cached_tokens


def pooled_hits(rows):
    """One cache as large as all the workers' together, which serves each request at once."""
    pool, num_hits = BlockPool(NUM_WORKERS * LIMITS.num_blocks), 0
    for row in rows:
        hashes = row["hash_ids"][: (row["input_length"] - 1) // BLOCK_SIZE]
        block_ids = pool.find_prefix(hashes)
        pool.share(block_ids)
        num_hits += len(block_ids) * BLOCK_SIZE
        for block_hash in hashes[len(block_ids) :]:
            block_ids.append(pool.allocate())
            pool.index(block_ids[-1], block_hash)
        pool.release(block_ids)
    return num_hits


def report(name, clusters, num_tokens):
    hits = sum(cluster.num_hits for cluster in clusters) / num_tokens
    waits = quantiles([s for cluster in clusters for s in cluster.first_token_s], n=100)
    print(
        f"{name:12} {hits:.1%} of prompt tokens cached; first token after "
        f"{waits[49]:.2f} s (median), {waits[94]:.2f} s (p95), {waits[98]:.2f} s (p99)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--token-us", type=float, default=25, help="one token's arithmetic")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.trace.read_text().splitlines()]
    num_tokens, token_s = sum(row["input_length"] for row in rows), args.token_us / 1e6

    print(f"{'pooled':12} {pooled_hits(rows) / num_tokens:.1%} of prompt tokens cached")
    report("placement", [Cluster(NUM_WORKERS, token_s).run(rows)], num_tokens)
    turns = [Cluster(1, token_s).run(rows[i::NUM_WORKERS]) for i in range(NUM_WORKERS)]
    report("round-robin", turns, num_tokens)


if __name__ == "__main__":
    main()
