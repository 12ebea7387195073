"""Each Triton kernel equals the portable one. The interpreter is slow, so a GPU gets more."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gaudi_serve.kernels.cuda import device, sampler
from gaudi_serve.kernels.interface import HeadWeights, LinearWeights, NormWeights
from gaudi_serve.kernels.sampling import NO_TOKEN
from tests.support.rig import (
    Rig,
    all_rows,
    assert_close,
    batch_of,
    both_rigs,
    builder,
    in_chunks,
    options_for,
    randn,
    random_edits,
    random_rows,
    spec_of,
)

HAS_GPU = torch.cuda.is_available()
LENGTH = 690 if HAS_GPU else 40
NUM_DRAWS = 150 if HAS_GPU else 8

SPECS = {
    "odd sizes": ({"heads": 5, "kv_heads": 1, "size": 22, "pairs": 5, "normed": True}, 7),
    "window": ({"heads": 2, "kv_heads": 1, "pairs": 0, "window": 21, "softcap": 2.0}, 16),
}
if HAS_GPU:
    SPECS |= {
        "llama": ({"heads": 32, "kv_heads": 8, "size": 128}, 128),
        "wide heads": ({"heads": 2, "kv_heads": 2, "size": 256}, 48),
        "one key head": ({"heads": 71, "kv_heads": 1, "size": 64}, 32),
        "one-token blocks": ({"size": 6, "window": 1}, 1),
    }


@pytest.fixture(autouse=True)
def short_steps(monkeypatch):
    """So that the interpreter's small inputs still take several."""
    if not HAS_GPU:
        choose = device.choose_tiling
        monkeypatch.setattr(device, "choose_tiling", lambda *a: choose(*a)._replace(num_keys=16))
        monkeypatch.setattr(sampler, "_MAX_WIDTH", 32)


def table_for(spec):
    return randn(LENGTH, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)


@pytest.mark.parametrize("centered", [False, True])
def test_a_sum_and_its_norm(cuda, dtype, centered):
    weights = NormWeights(randn(75), 1e-5, randn(75) if centered else None, centered)

    def build(kernels):
        norm = kernels.norm(weights)

        def layers(hidden, inputs):
            for scale in (1.0, 0.4):
                hidden = kernels.add(hidden, norm(hidden, inputs), scale)
            return norm(hidden, inputs)

        return layers

    rigs = both_rigs(options_for(dtype), randn(3, 75), build, cuda)
    assert_close(*(rig(all_rows(3)) for rig in rigs), dtype, slack=2)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", None])
def test_a_gate(cuda, dtype, activation):
    weights = LinearWeights(randn(2 * 1051, 19) / 2, randn(2 * 1051), activation, gated=True)
    rigs = both_rigs(options_for(dtype), randn(3, 19), lambda k: k.linear(weights), cuda)
    assert_close(*(rig(all_rows(3)) for rig in rigs), dtype)


@pytest.mark.parametrize("name", SPECS)
def test_prompts_and_decodes_in_one_pass(cuda, dtype, name):
    fields, block_size = SPECS[name]
    spec, width = spec_of(**fields), LENGTH // block_size + 1
    tables = np.random.default_rng(0).permutation(2 * width).reshape(2, width)
    options = options_for(dtype, block_size=block_size, max_num_seqs=4)
    ours, portable = both_rigs(options, table_for(spec), builder(spec, 2 * width), cuda)
    half = LENGTH // 2
    for chunks in (
        [(range(LENGTH - 5), 0), ([3], 0)],
        [([7], LENGTH - 5), (range(half), 1)],
        [(range(3), LENGTH - 4), ([9], half + 1)],
        [([1], LENGTH - 1)],
    ):
        batch = batch_of(chunks, tables[: len(chunks)])
        assert_close(ours(batch), portable(batch), dtype, slack=2)


@pytest.mark.skipif(not HAS_GPU, reason="the interpreter rounds to FP8 in its own way")
def test_an_fp8_cache_saturates(cuda, dtype):
    spec = spec_of(pairs=0)
    table = table_for(spec)
    table[5, -32:] *= 1024
    options = options_for(dtype, cache_dtype=torch.float8_e4m3fn)
    rigs = both_rigs(options, table, builder(spec, 20), cuda)
    assert_close(*(in_chunks(rig, range(300), [290, 1, 9], range(20)) for rig in rigs), dtype)


@pytest.mark.parametrize("poison", [torch.nan, -1e30])
def test_an_overflow_reaches_only_the_tokens_that_see_it(cuda, dtype, poison):
    spec = spec_of(heads=2, kv_heads=1)
    table = table_for(spec)
    table[20, -1] = poison
    rig = Rig(cuda, options_for(dtype, max_num_seqs=2), table, builder(spec, 2))
    mixed = rig(batch_of([([0, 1, 20, 3], 0), (range(4), 0)], [[0], [1]]))
    assert mixed.isfinite().all(-1).tolist() == [True] * 2 + [False] * 2 + [True] * 4
    assert rig(batch_of([([4], 4)], [[0]])).isnan().all()
    assert_close(in_chunks(rig, range(4), [1, 3], [0]), mixed[4:], dtype)


def draw_on_both(cuda, logits, rows):
    results, weights = [], HeadWeights(torch.eye(logits.shape[1]))
    options = options_for(torch.float32, max_num_batched_tokens=len(logits))
    for rig in both_rigs(options, logits, lambda _: lambda x, _: x, cuda):
        rig.device._is_sampler_warm = True
        hidden, head = rig.run(all_rows(len(logits))), rig.device.kernels.head(weights)
        [samples] = rig.device.fetch([rig.device.sample(hidden, head, rows)])
        results.append(samples.token_ids.tolist())
    return results


@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("vocab_size", [7, 20011] if HAS_GPU else [77])
def test_the_sampler_draws_the_portable_ones_tokens(cuda, vocab_size, has_ties):
    random = np.random.default_rng(vocab_size + has_ties)
    logits = 3 * torch.randn(NUM_DRAWS, vocab_size)
    logits[0, 0] = torch.nan
    rows = replace(
        random_rows(NUM_DRAWS, random),
        edits=random_edits(NUM_DRAWS, vocab_size, random),
        allowed=random.integers(-(2**31), 2**31, (NUM_DRAWS, -(-vocab_size // 32)), np.int32),
        forced_token_ids=np.where(np.arange(NUM_DRAWS) == 1, 3, NO_TOKEN).astype(np.int32),
    )
    rows.allowed[2] = 0
    ours, portable = draw_on_both(cuda, logits.round() if has_ties else logits, rows)
    assert ours == portable
    assert ours[:3] == [NO_TOKEN, 3, NO_TOKEN]


@pytest.mark.parametrize("extreme", [{"temperatures": 1e-44}, {"top_ps": 0}, {"min_ps": 1}])
def test_extreme_settings_pick_the_likeliest(cuda, extreme):
    logits, rows = torch.randn(8, 30), random_rows(8, np.random.default_rng(0))
    rows = replace(rows, **{name: np.full(8, v, np.float32) for name, v in extreme.items()})
    assert draw_on_both(cuda, logits, rows)[0] == logits.argmax(1).tolist()
