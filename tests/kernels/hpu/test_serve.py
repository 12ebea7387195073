"""A worker of two ranks, which real Ray places on the double's cards."""

from concurrent.futures import ThreadPoolExecutor

from gaudi_serve import Pipeline, SamplingParams
from tests.support.gaudi import gaudi_environment, is_card_busy
from tests.support.server import run_server

MODEL = "openai-community/gpt2"
MODULES = (4, 6)  # as in a container; Ray calls them 0 and 1
SIZES = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_graphs": 4,
}
PROMPTS = ["Count along: " + "one, two, three, " * 22, "The capital of France is", "def fib(n):"]
SAMPLING = [{"temperature": 0}, {"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}]


def test_a_real_model_gives_the_portable_output(tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    environment = gaudi_environment(tmp_path, MODULES)
    with run_server(MODEL, *flags, "--tensor-parallel-size=2", env=environment) as server:

        def complete(prompt, sampling):
            body = {"model": MODEL, "prompt": prompt, "max_tokens": 8, **sampling}
            return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]

        with ThreadPoolExecutor() as threads:
            texts = list(threads.map(complete, PROMPTS, SAMPLING))
        assert all(is_card_busy(tmp_path, module) for module in MODULES)
        assert server.status()["compiles_after_warmup"] == 0
    with Pipeline(MODEL, device="portable", **SIZES) as pipeline:
        results = pipeline.generate(PROMPTS, [SamplingParams(max_tokens=8, **s) for s in SAMPLING])
    assert texts == [result.text for result in results]
