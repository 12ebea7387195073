"""Times `Pipeline` on a GPU, beside transformers' continuous batching and the card's roofline.

    python -m benchmarks.gpu MODEL

Neither has clients, so each call takes as many prompts as the workload has clients. transformers
runs the manager behind `generate_batch`, kept warm, because that call would time its start too.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from random import Random

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from triton.testing import do_bench

from benchmarks.ceiling import ModelCosts, ceiling
from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.bench.workloads import WORKLOADS, Lengths, Workload

Generate = Callable[[list[str], list[int]], int]  # prompts and output lengths to tokens generated

DRAW = {"temperature": 0.8, "top_p": 0.95}
OTHER_SHAPES = (
    Workload("odd", 7, [Lengths(333, 47), Lengths(91, 77)] * 7),
    Workload("crowd", 96, [Lengths(45, 37)] * 96),
    Workload("context-7000", 1, [Lengths(7000, 50)]),
)
ALL_WORKLOADS = WORKLOADS | {workload.name: workload for workload in OTHER_SHAPES}


@contextmanager
def gaudi_serve(model: str) -> Iterator[Generate]:
    def generate(prompts: list[str], lengths: list[int]) -> int:
        params = [SamplingParams(max_tokens=n, ignore_eos=True, **DRAW) for n in lengths]
        return sum(len(result.token_ids) for result in pipeline.generate(prompts, params))

    with Pipeline(model, device="cuda") as pipeline:
        yield generate


@contextmanager
def transformers(model: str, use_cuda_graph: bool) -> Iterator[Generate]:
    def generate(prompts: list[str], lengths: list[int]) -> int:
        for token_ids, length in zip(tokenizer(prompts).input_ids, lengths, strict=True):
            manager.add_request(token_ids, max_new_tokens=length)
        return sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)

    tokenizer = AutoTokenizer.from_pretrained(model)
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, device_map="cuda")
    with loaded.continuous_batching_context_manager(
        GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1, **DRAW),
        continuous_batching_config=ContinuousBatchingConfig(
            num_blocks=256, max_batch_tokens=2048, use_cuda_graph=use_cuda_graph
        ),
    ) as manager:
        yield generate


ENGINES = {
    "gaudi-serve": gaudi_serve,
    "transformers": partial(transformers, use_cuda_graph=False),
    "transformers-graphs": partial(transformers, use_cuda_graph=True),
}


def tokens_per_second(generate: Generate, workload: Workload) -> float:
    prompts = workload.prompts(Random())
    lengths = [output for _, output in workload.requests]
    size = workload.num_clients
    started = time.perf_counter()
    calls = range(0, len(prompts), size)
    num_tokens = sum(generate(prompts[at : at + size], lengths[at : at + size]) for at in calls)
    assert num_tokens == sum(lengths), "a request ended early"
    return num_tokens / (time.perf_counter() - started)


def measure_roofline() -> tuple[float, float]:
    """Bytes read and written a second by a copy, and the operations a second of a product."""
    source, target = torch.randn(2, 2**30, dtype=torch.bfloat16, device="cuda")
    square = source[: 8192**2].view(8192, 8192)
    copy_ms = do_bench(lambda: target.copy_(source), return_mode="min")
    product_ms = do_bench(lambda: square @ square.T, return_mode="min")
    return 2e3 * source.nbytes / copy_ms, 2e3 * 8192**3 / product_ms


def time_engine(name: str, model: str, limits: dict[str, float], num_runs: int) -> None:
    started = time.perf_counter()
    with ENGINES[name](model) as generate:
        print(f"{name}: ready in {time.perf_counter() - started:.1f} s")
        for workload, limit in limits.items():
            runs = [tokens_per_second(generate, ALL_WORKLOADS[workload]) for _ in range(num_runs)]
            print(f"  {workload}: {max(runs):,.0f} tokens/s, {max(runs) / limit:.0%} of roofline")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=ALL_WORKLOADS)
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()
    rates, costs = measure_roofline(), ModelCosts.of_llama(arguments.model)
    print(
        f"{torch.cuda.get_device_name()}: {rates[0] / 1e9:,.0f} GB/s, {rates[1] / 1e12:.0f} TFLOP/s"
    )
    limits = {name: ceiling(ALL_WORKLOADS[name], costs, *rates) for name in arguments.workloads}
    for name in arguments.engines:
        gc.collect()
        torch.cuda.empty_cache()
        time_engine(name, arguments.model, limits, arguments.runs)


if __name__ == "__main__":
    main()
