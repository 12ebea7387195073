"""How many tokens a second the scheduler and one ingress carry, when the worker computes nothing.

    python -m benchmarks.control_plane [--streams 256] [--tokens 512] [--only direct|proxy]

The client, the worker and Ray share the machine, so the figures are a lower bound.
"""

import argparse

import psutil

from gaudi_serve.bench.client import Target
from gaudi_serve.bench.load import run_workload
from gaudi_serve.bench.workloads import Lengths, Workload
from tests.support.null_server import run_null_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def cpu_seconds(server):
    """Of each process on a token's way."""
    seconds = {"client": sum(psutil.Process().cpu_times()[:2])}
    for process in psutil.Process(server.process.pid).children(recursive=True):
        title = process.cmdline()[0]
        for role in "Ingress", "Scheduler", "Worker", "ProxyActor":
            if title.startswith("ray::") and role in title:
                seconds[role] = sum(process.cpu_times()[:2])
    return seconds


def measure(server, num_streams, num_tokens):
    target = Target(server.url, server.model)
    run_workload(target, Workload("warm-up", 8, [Lengths(128, 16)] * 8))
    workload = Workload("streams", num_streams, [Lengths(128, num_tokens)] * 2 * num_streams)
    before = cpu_seconds(server)
    report = run_workload(target, workload)
    assert not report.failures, report.failures
    total = len(workload.requests) * num_tokens
    costs = (f"{k} {(v - before[k]) / total * 1e6:.1f}" for k, v in cpu_seconds(server).items())
    return f"{report.tokens_per_second:,.0f} tokens/s; CPU µs per token: {', '.join(costs)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--only", choices=["direct", "proxy"])
    options = parser.parse_args()
    for route in [options.only] if options.only else ["direct", "proxy"]:
        with run_null_server(
            MODEL, route == "proxy", max_num_seqs=options.streams, max_token_hold_s=0
        ) as server:
            print(f"{route}: {measure(server, options.streams, options.tokens)}", flush=True)


if __name__ == "__main__":
    main()
