"""Workers that real Ray places on the double's cards."""

from concurrent.futures import ThreadPoolExecutor

from gaudi_serve import Pipeline, SamplingParams
from tests.support.checkpoints import save_checkpoint
from tests.support.gaudi import gaudi_environment, is_card_busy
from tests.support.server import run_server

SIZES = {
    "dtype": "float32",
    "max_model_len": 256,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "max_graphs": 4,
}
PROMPTS = ["The capital of France is", "Count along: " + "one, two, three, " * 22, "def fib(n):"]
SAMPLING = [{"temperature": 0}, {"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}]


def serve_and_compare(model, folder, modules, *flags):
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    with run_server(model, *sizes, *flags, env=gaudi_environment(folder, modules)) as server:

        def complete(prompt, sampling):
            create = server.client().completions.create
            return create(model=server.model, prompt=prompt, max_tokens=8, **sampling)

        with ThreadPoolExecutor() as threads:
            texts = [reply.choices[0].text for reply in threads.map(complete, PROMPTS, SAMPLING)]
        assert all(is_card_busy(folder, module) for module in modules)
        assert server.status()["compiles_after_warmup"] == 0
    with Pipeline(model, device="portable", **SIZES) as pipeline:
        results = pipeline.generate(PROMPTS, [SamplingParams(max_tokens=8, **s) for s in SAMPLING])
    assert texts == [result.text for result in results]
    return texts


def test_a_real_model_gives_the_portable_output(tmp_path):
    texts = serve_and_compare("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, (0,))
    assert texts[0].startswith(" Paris")


def test_two_ranks_on_a_containers_cards_give_one_ranks_output(tmp_path):
    model = str(save_checkpoint(tmp_path / "model"))
    serve_and_compare(model, tmp_path, (4, 6), "--device", "hpu", "--tensor-parallel-size", "2")
