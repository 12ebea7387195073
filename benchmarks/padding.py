"""The padding of each bucket strategy, on given traces and on three kinds of random traffic.

    python benchmarks/padding.py [TRACE.csv ...]

`fitted` learns from the first half of a trace, and is judged on the second. No model runs, so the
figures do not depend on the machine.
"""

import sys
from math import log
from pathlib import Path
from random import Random

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.scheduler.replay import fit_to_trace, replay
from gaudi_serve.scheduler.trace import TraceRow, read_trace

LIMITS = ShapeLimits(128, 4096, 8192, 128, 2048)
MEDIANS = {"long prompts": (3000, 20), "long answers": (100, 250), "short": (100, 30)}


def random_trace(medians):
    random = Random(0)
    return [
        TraceRow(*(1 + int(random.lognormvariate(log(median), 0.8)) for median in medians))
        for _ in range(4000)
    ]


def print_row(labels, buckets, outcome, baseline):
    pairs = (1 + outcome.padding["attention"]) / (1 + baseline.padding["attention"])
    padding = (f"{outcome.padding[kind]:.1%}" for kind in ("token", "block"))
    cells = (*labels, buckets.num_graphs, *padding, f"{pairs:.2f}", f"{outcome.num_forwards:,}")
    assert not outcome.num_misses
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(name, rows, num_clients):
    exponential = build_buckets(BucketSettings(bucket_strategy="exponential"), LIMITS)
    balanced = build_buckets(BucketSettings(), LIMITS)
    past, future = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    fitted = fit_to_trace(past, num_clients, LIMITS, max_graphs=65)
    for part, strategies in (
        (rows, {"exponential": exponential, "balanced": balanced}),
        (
            future,
            {"exponential, half": exponential, "balanced, half": balanced, "fitted, half": fitted},
        ),
    ):
        outcomes = [replay(part, num_clients, LIMITS, buckets) for buckets in strategies.values()]
        for (strategy, buckets), outcome in zip(strategies.items(), outcomes, strict=True):
            print_row((name, num_clients, strategy), buckets, outcome, outcomes[0])


if __name__ == "__main__":
    traces = {Path(name).stem: read_trace(Path(name)) for name in sys.argv[1:]}
    traces |= {name: random_trace(medians) for name, medians in MEDIANS.items()}
    print("| Traffic | Clients | Buckets | Graphs | Tokens | Blocks | Pairs | Forwards |")
    for name, rows in traces.items():
        for num_clients in (24, 100):
            compare(name, [row for row in rows if sum(row) <= LIMITS.max_model_len], num_clients)
