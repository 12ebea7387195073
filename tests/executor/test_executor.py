"""The executor under plans written by hand."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher

from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket
from gaudi_serve.config import EngineSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.executor import open_executor
from gaudi_serve.executor.guesses import Guess, History
from gaudi_serve.grammar import Grammars
from gaudi_serve.kernels.portable.device import PortableDevice
from gaudi_serve.messages import Admission, BlockGrant, Chunk, Sampling, StepPlan
from tests.support.checkpoints import (
    edited_tensors,
    load_reference,
    reference_greedy,
    save_checkpoint,
)

PROMPT = list(range(100, 120))
POISON = 7  # this token's embedding is not a number
BLOCKS_PER_SEAT = 4
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("llama"))
    with edited_tensors(folder / "model.safetensors") as tensors:
        tensors["model.embed_tokens.weight"][POISON] = float("nan")
    return folder


def open_tiny(model, **settings):
    sizes = {"dtype": "float32", "block_size": 16, "max_model_len": 64, "max_num_seqs": 4}
    return open_executor(EngineSettings(model=str(model), **sizes | settings))


@pytest.fixture(scope="module", params=["portable", "cpu"])
def executor(model, request):
    executor = open_tiny(model, device=request.param, max_num_batched_tokens=128)
    yield executor
    executor.close()


def admit(seat, token_ids=PROMPT, **sampling):
    fields = {"max_tokens": 10, "seed": 1} | sampling
    return Admission(seat, token_ids, len(PROMPT), Sampling(**fields))


def step(executor, admissions=(), decodes=()):
    plan = StepPlan(
        number=0,
        admissions=list(admissions),
        grants=[
            BlockGrant(a.seat, [a.seat * BLOCKS_PER_SEAT + i for i in range(BLOCKS_PER_SEAT)])
            for a in admissions
        ],
        chunks=[Chunk(a.seat, 0, len(a.token_ids)) for a in admissions],
        decodes=list(decodes),
        prefill_bucket=PrefillBucket(128, 0) if admissions else None,
        decode_bucket=DecodeBucket(4, 16) if decodes else None,
    )
    return executor.step(plan)


def run(executor, *admissions):
    """Each seat's tokens. Decodes go on past the end, as those of a plan in flight do."""
    seats = [admission.seat for admission in admissions]
    results = [step(executor, admissions)] + [step(executor, decodes=seats) for _ in range(12)]
    tokens = [token for result in results for token in result.tokens]
    return [[token.token_id for token in tokens if token.seat == seat] for seat in seats]


def regex(pattern):
    return LLMatcher.grammar_from_regex(pattern)


def test_draws_depend_on_the_seed_and_not_on_the_neighbours(executor):
    [alone] = run(executor, admit(0, top_p=0.9))
    other_seed, _, crowded = run(
        executor, admit(0, top_p=0.9, seed=2), admit(1, temperature=0), admit(3, top_p=0.9)
    )
    assert len(alone) == 10
    assert alone == crowded != other_seed


@pytest.mark.parametrize(
    "sampling",
    [
        {"presence_penalty": -2, "frequency_penalty": 0.7, "repetition_penalty": 1.3},
        {"min_tokens": 6, "end_token_ids": (9,), "logit_bias": {9: 100}},
        {"grammar": regex("[a-f]{5}[0-9]{30}")},
    ],
)
def test_a_request_goes_on_from_its_tokens_alone(executor, sampling):
    if "grammar" in sampling:
        executor._matchers.compile(sampling["grammar"]).result()
    [whole] = run(executor, admit(0, **sampling))
    [rest] = run(executor, admit(2, PROMPT + whole[:4], **sampling))
    assert len(whole) == (7 if "min_tokens" in sampling else 10)
    assert rest == whole[4:]


def test_a_non_finite_value_ends_only_its_own_request(executor, model):
    poisoned = admit(1, [POISON, *PROMPT[1:]])
    result = step(executor, [admit(0), poisoned])
    assert ([t.seat for t in result.tokens], [f.seat for f in result.failures]) == ([0], [1])

    expected = reference_greedy(load_reference(model), PROMPT, 10)
    assert run(executor, admit(0, temperature=0), poisoned) == [expected, []]
    assert run(executor, admit(1, temperature=0)) == [expected]  # in the blocks that it wrote


def test_right_guesses_go_no_further_than_the_request(model, monkeypatch):
    answer = reference_greedy(load_reference(model), PROMPT, 20)

    def foresee(_, token_ids, most):
        return Guess(8, (PROMPT + answer)[len(token_ids) :][:most])

    monkeypatch.setattr(History, "guess", foresee)
    executor = open_tiny(model, device="cpu")
    step(executor, [admit(0, temperature=0)])
    assert len(step(executor, decodes=[0]).tokens) == executor._runner.num_guessing_rows > 1
    for length in range(2, 10):
        assert run(executor, admit(0, temperature=0, max_tokens=length)) == [answer[:length]]
        stopping = admit(0, temperature=0, end_token_ids=(answer[length],))
        assert run(executor, stopping) == [answer[: answer.index(answer[length]) + 1]]


def test_a_slow_grammar_defers_its_seat_and_stalls_no_other(executor, monkeypatch):
    may_finish, compile_now, grammar = threading.Event(), Grammars.compile, regex("slow")
    monkeypatch.setattr(Grammars, "compile", lambda *a: may_finish.wait() and compile_now(*a))
    result = step(executor, [admit(0), admit(1, grammar=grammar)])
    may_finish.set()
    assert ([token.seat for token in result.tokens], result.deferred) == ([0], [1])

    executor._matchers.compile(grammar).result()
    [token_ids] = run(executor, admit(1, grammar=grammar))
    assert executor.checkpoint.tokenizer.decode(token_ids) == "slow"


def test_the_cache_has_the_size_that_was_asked_for(model):
    executor = open_tiny(model, device="portable", kv_cache_memory_bytes=5 * BLOCK_BYTES + 1)
    assert executor.spec.num_blocks == 5


@pytest.mark.parametrize(("default_blocks", "num_blocks"), [(9, 9), (1, BLOCKS_PER_SEAT)])
def test_the_default_cache_holds_at_least_one_request(
    model, monkeypatch, default_blocks, num_blocks
):
    monkeypatch.setattr(PortableDevice, "default_cache_bytes", default_blocks * BLOCK_BYTES)
    assert open_tiny(model, device="portable").spec.num_blocks == num_blocks


def test_ranks_take_the_smallest_of_their_default_caches(model):
    runner = open_tiny(model, device="portable")._runner
    other_rank = iter([2**30, 6 * BLOCK_BYTES])  # its spare memory, then its default
    runner._group = SimpleNamespace(minimum=lambda ours: min(ours, next(other_rank)))
    assert runner._fit_cache().num_blocks == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"kv_cache_memory_bytes": 3 * BLOCK_BYTES},
            "lower max_model_len to 48, or raise .* 32768",
        ),
        ({"kv_cache_memory_bytes": 2**50}, "only .* of memory is left"),
        ({"tensor_parallel_size": 2}, "needs a cluster"),
    ],
)
def test_refusals(model, settings, message):
    with pytest.raises(StartupError, match=message):
        open_tiny(model, device="portable", **settings)


def test_the_cpu_device_runs_in_the_buckets_that_it_is_given(model):
    prompts = [PROMPT, PROMPT[:3], PROMPT[5:]]
    settings = {"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 16, "max_graphs": 6}
    with Pipeline(model, **settings) as pipeline:
        params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        results = pipeline.generate(prompts, params)
        status = asyncio.run(pipeline._engine.status())
    reference = load_reference(model)
    assert [r.token_ids for r in results] == [reference_greedy(reference, p, 8) for p in prompts]
    assert status["padding"]["block"] > 0
