"""The sampler picks the portable sampler's tokens."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gaudi_serve.kernels.interface import HeadWeights
from gaudi_serve.kernels.sampling import NO_TOKEN, LogitEdits, SampleRows
from tests.support.cpu_rig import all_rows, both_rigs, options_for, randn


def sample_on_both(hidden, weights, rows, dtype=torch.float32, **extras):
    results = []
    for rig in both_rigs(options_for(dtype), hidden, lambda _: lambda x, _: x):
        head, states = rig.device.kernels.head(weights), rig.run(all_rows(len(hidden), **extras))
        results += rig.device.fetch([rig.device.sample(states, head, rows)])
    return results


def random_rows(count, random):
    def choose(dtype, *values):
        return random.choice(values, count).astype(dtype)

    return SampleRows(
        keys=random.integers(2**32, size=count, dtype=np.uint32),
        temperatures=choose(np.float32, 0, 0.3, 0.8, 1, 5),
        top_ks=choose(np.int32, 0, 0, 1, 5, 50, 10**6),
        top_ps=choose(np.float32, 1, 0.95, 0.5, 0.01),
        min_ps=choose(np.float32, 0, 0, 0.05, 1),
    )


def random_edits(count, vocab_size, random):
    rows, token_ids = np.nonzero(
        random.random((count, vocab_size)) < random.random((count, 1)) - 0.5
    )
    biases = random.choice([0, 2, -np.inf], len(rows))
    penalties, offsets = random.choice([1, 1.5], len(rows)), random.normal(size=len(rows))
    return LogitEdits(
        *(column.astype(np.int32) for column in (rows, token_ids)),
        *(column.astype(np.float32) for column in (biases, penalties, offsets)),
    )


@pytest.mark.parametrize("vocab_size", [7, 1001, 5000])
def test_filters(dtype, vocab_size):
    rows = random_rows(150, np.random.default_rng(vocab_size))
    weights = HeadWeights(randn(vocab_size, 32) / 2)
    ours, portable = sample_on_both(randn(150, 32), weights, rows, dtype)
    assert ours.token_ids.tolist() == portable.token_ids.tolist()


@pytest.mark.parametrize("vocab_size", [7, 1001])
def test_edits_masks_forced_tokens_and_logprobs(vocab_size):
    random, outputs = np.random.default_rng(0), range(1, 300, 2)
    rows = replace(
        random_rows(150, random),
        edits=random_edits(150, vocab_size, random),
        allowed=random.integers(-(2**31), 2**31, (150, -(-vocab_size // 32)), np.int32),
        wants_logprobs=random.random(150) < 0.7,
        forced_token_ids=random.choice([NO_TOKEN] * 5 + [3], 150).astype(np.int32),
    )
    weights = HeadWeights(randn(vocab_size, 19), scale=0.5, softcap=9.0)
    ours, portable = sample_on_both(randn(300, 19), weights, rows, outputs=outputs)
    assert ours.token_ids.tolist() == portable.token_ids.tolist()
    asked = rows.wants_logprobs & (ours.token_ids != NO_TOKEN)
    for actual, expected in zip(ours.logprobs, portable.logprobs, strict=True):
        np.testing.assert_allclose(actual[asked], expected[asked], atol=2e-5)


def test_equal_logits_stay_or_go_together():
    logits = torch.randint(4, (100, 40)).float()
    rows = random_rows(100, np.random.default_rng(0))
    ours, portable = sample_on_both(logits, HeadWeights(torch.eye(40)), rows)
    assert ours.token_ids.tolist() == portable.token_ids.tolist()


@pytest.mark.parametrize("extreme", [{"temperatures": 1e-44}, {"top_ps": 1e-30}, {"min_ps": 1}])
def test_extreme_settings_pick_the_likeliest(extreme):
    logits, rows = torch.randn(20, 40), random_rows(20, np.random.default_rng(0))
    rows = replace(rows, **{name: np.full(20, v, np.float32) for name, v in extreme.items()})
    ours, _ = sample_on_both(logits, HeadWeights(torch.eye(40)), rows)
    assert ours.token_ids.tolist() == logits.argmax(1).tolist()


def test_a_row_that_is_not_finite_fails_alone(dtype):
    hidden, rows = randn(4, 32), random_rows(4, np.random.default_rng(0))
    hidden[1, 0], hidden[2, 5] = torch.nan, torch.inf
    ours, portable = sample_on_both(hidden, HeadWeights(randn(5000, 32)), rows, dtype)
    assert (ours.token_ids == NO_TOKEN).tolist() == [False, True, True, False]
    assert ours.token_ids.tolist() == portable.token_ids.tolist()
