"""What the scheduler itself costs: a step, a long queue, a long context, and many workers.

python benchmarks/planning.py
"""

import time
import tracemalloc
from itertools import count
from random import Random
from statistics import median

import msgspec

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.messages import Request, Sampling, StepResult, WorkerSpec
from gaudi_serve.scheduler import Scheduler
from gaudi_serve.scheduler.idle_worker import IdleWorker

CARD_TOKENS_PER_S = 24_000  # Intel's figure for Llama 3.1 8B in FP8 on one Gaudi 3
NUM_ROWS = 256
ENCODE, DECODE_RESULT = msgspec.msgpack.encode, msgspec.msgpack.Decoder(StepResult).decode


def open_cluster(num_workers, context):
    limits = ShapeLimits(128, 2 * NUM_ROWS * context // 128, context, NUM_ROWS, 2048)
    buckets = build_buckets(BucketSettings(), limits)
    spec = WorkerSpec(fingerprint="", buckets=buckets, static_shapes=True, **limits._asdict())
    scheduler, workers = Scheduler(), {str(i): IdleWorker(spec) for i in range(num_workers)}
    for name in workers:
        scheduler.add_worker(name, spec)
    return scheduler, workers


def new_request(number, prompt_length, max_tokens):
    name, sampling = str(number), Sampling(max_tokens, seed=0)
    return Request(name, [number] * prompt_length, prompt_length, sampling, user=str(number % 50))


def time_step(prompt_length):
    scheduler, workers = open_cluster(1, 2 * prompt_length + 1024)
    for number in range(NUM_ROWS):
        scheduler.submit(new_request(number, prompt_length, 10**6))
    plans, commits = [], []
    while len(plans) < 300:
        start = time.perf_counter()
        plan = scheduler.plan("0")
        planned = time.perf_counter()
        result = workers["0"].step(plan)
        stepped = time.perf_counter()
        scheduler.commit("0", result)
        scheduler.take_events()
        if scheduler.load().num_running == NUM_ROWS and not plan.chunks:
            plans.append(planned - start)
            commits.append(time.perf_counter() - stepped)
    print(
        f"{NUM_ROWS} rows of {prompt_length} tokens: plan {median(plans) * 1e3:.3f} ms "
        f"(slowest {max(plans) * 1e3:.3f}), commit {median(commits) * 1e3:.3f} ms"
    )


def run_queue(num_requests, prompt_length):
    scheduler, workers = open_cluster(1, 2 * prompt_length)
    for number in range(num_requests):
        scheduler.submit(new_request(number, prompt_length, 16))
    while not scheduler.is_idle:
        scheduler.commit("0", workers["0"].step(scheduler.plan("0")))
        scheduler.take_events()


def time_queue(num_requests, prompt_length):
    start = time.process_time()
    run_queue(num_requests, prompt_length)
    seconds = time.process_time() - start
    tracemalloc.start()
    run_queue(num_requests, prompt_length)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{num_requests} queued prompts of {prompt_length}: {seconds:.2f} s, {peak / 1e6:.0f} MB")


def time_workers(num_workers):
    """Full workers on prompts and answers of about 128 tokens, with the messages' encoding."""
    scheduler, workers = open_cluster(num_workers, 1024)
    random, numbers, results, worker_s = Random(0), count(), [], 0.0
    start = time.process_time()
    while scheduler.tally.num_generated_tokens < max(300_000, 40_000 * num_workers):
        for _ in range(NUM_ROWS * num_workers - len(scheduler.roster.jobs)):
            scheduler.submit(new_request(next(numbers), 128, random.randint(64, 192)))
        for name, plan in scheduler.plan_all():
            ENCODE(plan)
            before = time.process_time()
            results.append((name, ENCODE(workers[name].step(plan))))
            worker_s += time.process_time() - before
        name, result = results.pop(0)
        scheduler.commit(name, DECODE_RESULT(result))
        ENCODE(scheduler.take_events())
    rate = scheduler.tally.num_generated_tokens / (time.process_time() - start - worker_s)
    print(f"{num_workers} workers: {rate:,.0f} tokens/s, or {rate / CARD_TOKENS_PER_S:.0f} cards")


if __name__ == "__main__":
    for prompt_length in (1000, 10_000):
        time_step(prompt_length)
    for sizes in ((1000, 1000), (10_000, 1000), (1000, 10_000)):
        time_queue(*sizes)
    for num_workers in (1, 8, 32):
        time_workers(num_workers)
