"""Runs workloads through `Pipeline`, with as many seats as the workload has clients.

python -m benchmarks.offline batch single --set dtype=float32
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from random import Random

from benchmarks.book import Book
from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.bench.workloads import WORKLOADS, Workload


def tokens_per_second(pipeline: Pipeline, workload: Workload) -> float:
    prompts = workload.prompts(Random())
    params = [
        SamplingParams(max_tokens=output, temperature=0.8, top_p=0.95, ignore_eos=True)
        for _, output in workload.requests
    ]
    started = time.perf_counter()
    results = pipeline.generate(prompts, params)
    return sum(len(result.token_ids) for result in results) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--book", type=Path, help="a text to cut the prompts from")
    parser.add_argument("--set", action="append", default=[], metavar="SETTING=VALUE")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in arguments.set)
    for workload in map(WORKLOADS.get, arguments.workloads):
        if arguments.book:
            workload = replace(workload, write=Book(arguments.book, arguments.model).passage)
        with Pipeline(arguments.model, max_num_seqs=workload.num_clients, **settings) as pipeline:
            best = max(tokens_per_second(pipeline, workload) for _ in range(arguments.runs))
        print(f"{workload.name}: {best:.1f} tokens/s")


if __name__ == "__main__":
    main()
