"""What only a card can show: `make test-card`. `make test` does not collect this file."""

import os
import subprocess
import sys

import pytest

from gaudi_serve.kernels.registry import find_device
from tests.support.checkpoints import load_reference, reference_logits
from tests.support.server import run_server
from tests.support.streams import KINDS, all_finished, make_bodies, run_streams

pytestmark = pytest.mark.timeout(3600)

DEVICE = os.environ.get("DEVICE", "hpu")
LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"  # whose heads two cards can share
PROMPT = "Once upon a time, in a village at the foot of a mountain, there lived a clockmaker. "

# A model, its flags, and the mean error that rounding explains in a token's log probability.
CASES = {
    "bfloat16": (LLAMA, [], 0.1),
    "fp8": (LLAMA, ["--quantization", "fp8", "--kv-cache-dtype", "fp8"], 0.3),
    "two-cards": (GPT2, ["--tensor-parallel-size", 2], 0.3),
}


def test_each_kernel_agrees_with_the_portable_one():
    command = [sys.executable, "-m", "gaudi_serve", "doctor", "--self-test", "--device", DEVICE]
    assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize("case", CASES)
def test_a_server_agrees_with_transformers_and_compiles_nothing_under_load(case):
    model, flags, tolerance = CASES[case]
    plugin = find_device(DEVICE)[1]
    if case == "two-cards" and plugin.ray_resource and plugin.count() < 2:
        pytest.skip("this machine has no second card")
    flags = [*flags, "--device", DEVICE, "--max-model-len", 1024, "--max-num-seqs", 16]
    with run_server(model, *flags, "--max-graphs", 24) as server:
        # The second reply starts from the prefix that the first one cached.
        for _ in range(2):
            assert mean_error(server, model) < tolerance
        assert all_finished(run_streams(server, make_bodies(40, max_tokens=100, kinds=KINDS[:3])))
        totals = server.metrics()
    assert totals["vllm:prefix_cache_hits_total"] > 0
    assert totals["gaudi_serve_compiles_after_warmup_total"] == 0
    assert totals["gaudi_serve_cpu_fallbacks_total"] == 0


def mean_error(server, model):
    """Of a sampled reply, whose tokens are less certain than greedy ones and so show more."""
    prompt = server.http.post("/tokenize", json={"prompt": PROMPT * 10}).json()["tokens"]
    body = {"prompt": prompt, "max_tokens": 64, "ignore_eos": True, "temperature": 1, "seed": 0}
    body |= {"logprobs": 0, "return_token_ids": True}
    [choice] = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    logits = reference_logits(load_reference(model), prompt + choice["token_ids"])
    rows = logits[len(prompt) - 1 : -1].log_softmax(-1)
    scores = zip(rows, choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
    return sum(abs(float(row[token]) - score) for row, token, score in scores) / len(rows)
