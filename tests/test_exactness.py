"""In float32 a real model's greedy text is transformers', however its steps are scheduled."""

import asyncio
import re

import pytest
import torch
from transformers import AutoTokenizer

from gaudi_serve import Pipeline, SamplingParams
from tests.support.checkpoints import load_reference
from tests.support.server import run_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_TOKENS = 20
BLOCK_BYTES = 16 * 30 * 2 * 3 * 64 * 4
SETTINGS = {
    "dtype": "float32",
    "block_size": 16,
    "max_model_len": 96,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 7 * BLOCK_BYTES,  # four of the crowd start, but cannot all finish
}

ALONE = "The capital of France is"
STORY = (
    "Once upon a time, in a village at the foot of a mountain, there lived an old clockmaker who "
    "had never seen the sea. Every morning he opened his shop, wound every clock, and told the "
    "children about the ships in his books. One day"
)
CROWD = [
    "Water boils at a lower temperature on a mountain, because the pressure",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "The three largest planets of the solar system, in order of size, are",
    "To bake a simple loaf of bread you need flour, water, salt and",
]


@pytest.fixture(scope="module")
def expected():
    tokenizer, reference = AutoTokenizer.from_pretrained(MODEL), load_reference(MODEL)
    texts = {}
    for prompt in [ALONE, STORY, *CROWD]:
        ids = torch.tensor([tokenizer.encode(prompt)])
        output = reference.generate(ids, max_new_tokens=NUM_TOKENS, do_sample=False)
        texts[prompt] = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    return texts


class ThroughPipeline:
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def generate(self, prompts):
        params = SamplingParams(max_tokens=NUM_TOKENS, temperature=0)
        results = self.pipeline.generate(prompts, params)
        return [result.text for result in results], results[0].num_cached_tokens

    def metrics(self):
        return asyncio.run(self.pipeline._engine.metrics()).decode()


class ThroughHttp:
    def __init__(self, server):
        self.server = server

    def generate(self, prompts):
        reply = self.server.client().completions.create(
            model=MODEL, prompt=prompts, max_tokens=NUM_TOKENS, temperature=0
        )
        return [c.text for c in reply.choices], reply.usage.prompt_tokens_details.cached_tokens

    def metrics(self):
        return self.server.http.get("/metrics").text


@pytest.fixture(
    scope="module",
    params=[
        "pipeline-portable",
        "pipeline-cpu",
        "http-cpu",
        pytest.param("http-portable", marks=pytest.mark.slow),
    ],
)
def engine(request):
    interface, device = request.param.split("-")
    settings = SETTINGS | {"device": device}
    if interface == "pipeline":
        with Pipeline(MODEL, **settings) as pipeline:
            yield ThroughPipeline(pipeline)
    else:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        with run_server(MODEL, *flags) as server:
            yield ThroughHttp(server)


def test_alone(engine, expected):
    assert engine.generate([ALONE]) == ([expected[ALONE]], 0)


def test_in_chunks_and_then_on_a_prefix_hit(engine, expected):
    assert engine.generate([STORY]) == ([expected[STORY]], 0)
    assert engine.generate([STORY]) == ([expected[STORY]], 48)


def test_in_a_crowd_that_is_preempted(engine, expected):
    texts, _ = engine.generate(CROWD)
    assert texts == [expected[prompt] for prompt in CROWD]
    assert float(re.search(r"^vllm:num_preemptions_total\S* (.+)", engine.metrics(), re.M)[1]) > 0
