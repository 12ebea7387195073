"""Model features that depend on the scheduler and the frontend too."""

import pytest

from gaudi_serve import Pipeline, SamplingParams
from tests.support.checkpoints import VOCAB_SIZE, edit_json, reference_greedy
from tests.support.model_cases import CASES, plain

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
TOKENS = list(range(100, 160))


@pytest.fixture(params=["portable", "cpu"])
def open_pipeline(request):
    sizes = {"block_size": 16, "max_num_batched_tokens": 16, "max_num_seqs": 4}
    return lambda case: Pipeline(
        **case.settings.model_dump(), device=request.param, dtype="float32", **sizes
    )


def test_long_rope_never_mixes_short_and_long_keys(tmp_path, open_pipeline):
    """The factors switch past 32 tokens. All of these prompts start alike."""
    case = CASES["long_rope"](tmp_path)
    with open_pipeline(case) as pipeline:
        for length, num_cached in [(18, 0), (50, 0), (27, 16), (32, 16), (33, 32)]:
            [result] = pipeline.generate([TOKENS[:length]], GREEDY)
            assert result.token_ids == reference_greedy(case.reference, TOKENS[:length], 12)
            assert result.num_cached_tokens == num_cached


def test_adapters_are_chosen_by_name_and_share_no_prefix(tmp_path, open_pipeline):
    case = CASES["mixed_adapters"](tmp_path)
    names, prompt = [*case.settings.lora_modules, None], TOKENS[:40]
    references = [*case.adapted_references, case.reference]
    expected = [reference_greedy(reference, prompt, 12) for reference in references]
    assert len(set(map(tuple, expected))) == len(expected)
    with open_pipeline(case) as pipeline:
        alone = [pipeline.generate([prompt], GREEDY, adapter=name)[0] for name in names]
        mixed = pipeline.generate([prompt] * len(names), GREEDY, adapter=names)
    assert [r.token_ids for r in alone] == [r.token_ids for r in mixed] == expected
    assert [r.num_cached_tokens for r in alone + mixed] == [0] * 4 + [32] * 4


def test_padded_vocabulary_and_several_end_tokens(tmp_path, open_pipeline):
    case = plain(tmp_path, vocab_size=2 * VOCAB_SIZE)
    expected = reference_greedy(case.reference, TOKENS, 12)
    assert max(expected[:-1]) >= VOCAB_SIZE
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, expected[-1]])
    with open_pipeline(case) as pipeline:
        [result] = pipeline.generate([TOKENS], SamplingParams(max_tokens=50, temperature=0))
    assert (result.token_ids, result.finish_reason) == (expected, "stop")
