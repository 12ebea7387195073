"""What four adapters in one batch cost, against a pipeline that has none.

python -m benchmarks.adapters [--rank 16] [--runs 3]
"""

import tempfile
import time
from pathlib import Path
from random import Random

import typer

from benchmarks.random_adapters import MODEL, write_adapters
from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.bench.workloads import WORKLOADS

BATCH = WORKLOADS["batch"]


def tokens_per_second(pipeline: Pipeline, adapters: list[str | None]) -> float:
    prompts = BATCH.prompts(Random())
    length = BATCH.requests[0].num_output_tokens
    params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
    in_turn = [adapters[index % len(adapters)] for index in range(len(prompts))]
    started = time.perf_counter()
    pipeline.generate(prompts, params, adapter=in_turn)
    return length * len(prompts) / (time.perf_counter() - started)


def main(model: str = MODEL, rank: int = 16, runs: int = 3) -> None:
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        for paths in ({}, write_adapters(Path(folder), model, rank)):
            with Pipeline(model, max_num_seqs=BATCH.num_clients, lora_modules=paths) as pipeline:
                rates.append(
                    max(tokens_per_second(pipeline, [*paths] or [None]) for _ in range(runs))
                )
    base, adapted = rates
    print(f"no adapter: {base:.0f} tokens/s; four: {adapted:.0f} ({adapted / base - 1:+.0%})")


if __name__ == "__main__":
    typer.run(main)
