"""Guessed tokens save steps, and change no output."""

from random import Random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gaudi_serve import Pipeline, SamplingParams
from gaudi_serve.errors import StartupError
from gaudi_serve.executor.guesses import Guess, History, share_rows
from gaudi_serve.executor.seat import Seat
from gaudi_serve.messages import Admission, Sampling
from tests.support.checkpoints import load_reference, reference_greedy, save_checkpoint
from tests.support.toy_worker import toy_spec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = "".join(f"Row {n} of the table has a name and a price.\n" for n in range(1, 20))


def totals(pipeline):
    families = text_string_to_metric_families(pipeline._engine._scheduler.metrics().decode())
    values = {family.name: family.samples[0].value for family in families if family.samples}
    return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]


def test_a_guess_follows_the_latest_of_the_longest_matches():
    random = Random(0)
    for _ in range(100):
        history, tokens = History(), []
        for _ in range(30):
            tokens += random.choices([0, 1, 0xD800, 262_143], [9, 2, 1, 1], k=random.randint(1, 3))
            matches = [
                (size, end)
                for size in range(1, 9)
                for end in range(size, len(tokens))
                if tokens[end - size : end] == tokens[-size:]
            ]
            size, end = max(matches, default=(0, 0))
            continued = tokens[:]
            for index in range(7 if size else 0):
                continued.append(continued[end + index])
            assert history.guess(tokens, 7) == (size, continued[len(tokens) :])


def test_rows_go_to_the_longer_matches_first():
    guesses = [Guess(1, [1, 2, 3]), Guess(5, [3, 4, 5, 6, 7]), Guess(0, []), Guess(3, [8])]
    assert share_rows(guesses, 2) == [[], [3, 4], [], []]
    assert share_rows(guesses, 4) == [[], [3, 4, 5], [], [8]]


def test_a_crowd_takes_only_likely_guesses():
    weak = Guess(1, [1, 2, 3])
    assert [share_rows([weak] * count, 99)[0] for count in (1, 2, 4)] == [[1, 2], [1], []]


@pytest.mark.parametrize(("length", "num_guessed"), [(10, 3), (13, 0), (14, 0), (15, 7)])
def test_guesses_stop_short_of_the_long_rotation(length, num_guessed):
    admission = Admission(0, [1] * length, length, Sampling(max_tokens=30, seed=0))
    seat = Seat(admission, toy_spec(long_context_start=14), None)
    seat.num_blocks = 16
    assert len(seat.guess(7).token_ids) == num_guessed


def test_tokens_and_logprobs_keep_every_bit():
    requests = [
        SamplingParams(max_tokens=60, temperature=0, logprobs=2),
        SamplingParams(max_tokens=41, seed=1, top_p=0.9, logprobs=0, ignore_eos=True),
        SamplingParams(max_tokens=60, temperature=0, stop=["name and"]),
        SamplingParams(max_tokens=60, temperature=0, stop_token_ids=[284]),  # " and"
        SamplingParams(max_tokens=20, seed=2, frequency_penalty=0.5),
    ]
    outputs, counts = [], []
    for wanted in (False, None):
        with Pipeline(MODEL, device="cpu", max_model_len=512, prompt_lookup=wanted) as pipeline:
            results = [pipeline.generate([ROWS], params)[0] for params in requests]
            results += pipeline.generate([ROWS] * len(requests), requests)
            outputs.append([(r.token_ids, r.text, r.logprobs, r.finish_reason) for r in results])
            counts.append(totals(pipeline))
    assert outputs[0] == outputs[1]
    assert counts[0] == [0, 0]
    assert counts[1][0] > counts[1][1] > 50


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("block_size", [3, 16])
def test_at_the_ends_of_blocks_and_of_the_context(tiny, block_size):
    reference, prompt = load_reference(tiny), [5, 6, 7]
    sizes = {"dtype": "float32", "block_size": block_size, "max_model_len": 120}
    expected = reference_greedy(reference, prompt, 117)
    with Pipeline(str(tiny), device="cpu", **sizes) as pipeline:
        params = SamplingParams(max_tokens=None, temperature=0, ignore_eos=True)
        assert pipeline.generate([prompt], params)[0].token_ids == expected
        assert totals(pipeline)[0] > 0
        # The generated blocks are a sound prefix.
        assert pipeline.generate([prompt + expected[:100]], params)[0].token_ids == expected[100:]


@pytest.mark.parametrize("settings", [{"device": "portable"}, {"device": "cpu", "max_graphs": 9}])
def test_it_is_refused_where_it_cannot_work(tiny, settings):
    with pytest.raises(StartupError, match="prompt_lookup needs"):
        Pipeline(str(tiny), prompt_lookup=True, **settings)
