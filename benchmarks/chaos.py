"""Streams through faults on a real Ray cluster, against the same streams undisturbed.

    python -m benchmarks.chaos [--streams 1000] [--faults 50]

It makes a network namespace, so it needs root.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from random import Random
from typing import NamedTuple

import httpx
import psutil

from tests.support.checkpoints import save_checkpoint
from tests.support.ray_cluster import ray_cluster, read_config, set_num_workers
from tests.support.server import wait_for
from tests.support.streams import all_finished, make_bodies, run_streams

FAULTS = ("kill", "stop", "drain", "scheduler")


class Round(NamedTuple):
    fault: str
    num_hit: int  # streams that were unfinished when the fault struck
    num_lost: int
    num_changed: int
    moved_s: float  # until the requests were running elsewhere
    recomputed_s: float  # from then until the last of them had its next token


class Chaos:
    def __init__(self, cluster, config, seed=0):
        self._cluster, self._config, self._random = cluster, config, Random(seed)
        (self._service,) = cluster.run(set_num_workers(config, 2))

    def run_round(self, fault, num_streams, max_tokens):
        wait_for(lambda: len(self._service.ready_workers()) == 2)
        bodies = make_bodies(num_streams, max_tokens, self._random.random())
        calm = run_streams(self._service, [body | {"cache_salt": "calm"} for body in bodies])
        assert all_finished(calm), calm[0].error
        self._fault = fault
        after_tokens = self._random.randrange(1, max_tokens // 4)
        streams = run_streams(self._service, bodies, self._strike, after_tokens)
        if fault == "drain":
            self._cluster.scale(self._config, 2)
        resumed_at = [next((t for t in s.times if t > self._moved_at), 0) for s in self._hit]
        return Round(
            fault,
            num_hit=len(self._hit),
            num_lost=sum(not all_finished([stream]) for stream in streams),
            num_changed=sum(a.outcome != b.outcome for a, b in zip(calm, streams, strict=True)),
            moved_s=self._moved_at - self._struck_at,
            recomputed_s=max([self._moved_at, *resumed_at]) - self._moved_at,
        )

    def _strike(self, streams):
        before = self._service.status()
        busiest = max(before["workers"], key=lambda worker: worker["running"])
        victim = before["scheduler"] if self._fault == "scheduler" else busiest
        process = psutil.Process(victim["pid"])
        if self._fault == "drain":
            self._cluster.scale(self._config, 1)
        else:
            os.kill(process.pid, signal.SIGSTOP if self._fault == "stop" else signal.SIGKILL)
        self._struck_at = time.monotonic()
        self._hit = [stream for stream in streams if not stream.finish_reason]
        while not self._have_moved(before):
            time.sleep(0.02)
        self._moved_at = time.monotonic()
        if self._fault == "stop":  # it must be ended, or it would keep its card
            wait_for(lambda: not process.is_running())

    def _have_moved(self, before):
        with suppress(httpx.HTTPError):
            now = self._service.status()
            old = {worker["pid"] for worker in before["workers"]}
            ready = {worker["pid"] for worker in now["workers"] if worker["state"] == "ready"}
            if self._fault == "scheduler":
                assert ready <= old, "a worker did not stay warm"
                is_new = now["scheduler"] != before["scheduler"]
                return is_new and ready and not now["queue"]["waiting"]
            return old - ready and not now["queue"]["waiting"]
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ray_cluster() as cluster:
        model = save_checkpoint(folder, max_position_embeddings=options.max_tokens + 64)
        config = read_config("cpu.yaml", model=str(model), device=options.device, dtype="float32")
        chaos, rounds = Chaos(cluster, config), []
        for index in range(options.faults):
            fault, num_streams = FAULTS[index % len(FAULTS)], options.streams // options.faults
            rounds.append(chaos.run_round(fault, num_streams, options.max_tokens))
            print(rounds[-1], file=sys.stderr)
    print("fault      times  streams hit  lost  changed  slowest move  slowest recompute")
    for fault in FAULTS[: options.faults]:
        _, hit, lost, changed, moved, recomputed = zip(
            *(r for r in rounds if r.fault == fault), strict=True
        )
        print(
            f"{fault:10} {len(hit):5} {sum(hit):12} {sum(lost):5} {sum(changed):8} "
            f"{max(moved):11.2f} s {max(recomputed):16.2f} s"
        )
    sys.exit(any(r.num_lost or r.num_changed for r in rounds))


if __name__ == "__main__":
    main()
