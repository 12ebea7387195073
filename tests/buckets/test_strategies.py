from random import Random

import pytest

from gaudi_serve.buckets import build_buckets
from gaudi_serve.buckets.ranges import exponential_range, linear_range
from gaudi_serve.buckets.shapes import ShapeLimits
from gaudi_serve.buckets.strategies import exponential
from gaudi_serve.buckets.table import BucketTable
from gaudi_serve.config.scheduling import BucketSettings
from gaudi_serve.errors import StartupError

LIMITS = ShapeLimits(128, 4096, 8192, 128, 2048)


def test_ranges_equal_vllm_gaudis():
    assert exponential_range(128, 128, 2048, 10) == [128, 256, 384, 512, 640, 896, 1152, 1536, 2048]
    assert exponential_range(1, 2, 256, 9) == [1, 2, 4, 8, 14, 24, 42, 78, 140, 256]
    assert exponential_range(0, 1, 15, 5) == [0, 1, 2, 4, 8, 15]
    assert exponential_range(1, 2, 1, 1) == [1]
    assert linear_range(1, 32, 100) == [1, 2, 4, 8, 16, 32, 64, 96]
    assert linear_range(0, 4, 14) == [0, 4, 8, 12]
    assert linear_range(256, 128, 512) == [256, 384, 512]


def test_exponential_has_as_many_prompt_buckets_as_vllm_gaudis_default():
    assert len(exponential(LIMITS).prefill) == 72


def random_limits(random):
    block_size = random.choice([1, 3, 16, 128])
    num_request_blocks = random.choice([1, 2, 7, 64, 1024])
    return ShapeLimits(
        block_size,
        num_blocks=num_request_blocks * random.choice([1, 3, 50]),
        max_model_len=max(2, num_request_blocks * block_size - random.randrange(block_size)),
        max_num_seqs=random.choice([1, 2, 5, 128, 300]),
        max_num_batched_tokens=random.choice([1, 7, 100, 2048, 8192]),
    )


@pytest.mark.parametrize("strategy", ["balanced", "exponential", "linear"])
def test_a_strategy_is_complete_and_within_any_limits(strategy):
    random = Random(0)
    for _ in range(150):
        limits = random_limits(random)
        is_huge = limits.max_request_blocks > 64 or limits.block_size < 16
        if limits.num_blocks < limits.max_request_blocks or (strategy == "linear" and is_huge):
            continue
        buckets = build_buckets(BucketSettings(bucket_strategy=strategy), limits)
        assert strategy != "balanced" or buckets.num_graphs <= 130
        assert all(list(phase) == sorted(set(phase)) for phase in buckets)
        prefill, decode = (BucketTable(phase, limits.block_size) for phase in buckets)
        assert prefill.max_size(0) == limits.max_num_batched_tokens
        assert prefill.max_size(limits.max_request_blocks) > 0
        assert decode.max_size(limits.max_decode_blocks(limits.max_rows)) == limits.max_rows
        assert all(1 <= rows <= limits.max_rows for rows, _ in buckets.decode)
        assert all(1 <= blocks <= limits.num_blocks for _, blocks in buckets.decode)


@pytest.mark.parametrize("max_graphs", [2, 10, 40, 300])
def test_balanced_uses_the_graphs_that_it_is_given(max_graphs):
    buckets = build_buckets(BucketSettings(max_graphs=max_graphs), LIMITS)
    assert 0.8 * max_graphs <= buckets.num_graphs <= max_graphs


def test_chunks_shrink_as_context_grows():
    buckets = build_buckets(BucketSettings(), LIMITS._replace(max_model_len=131_072))
    table = BucketTable(buckets.prefill, 128)
    assert [table.max_size(blocks) for blocks in (128, 256, 1024)] == [2048, 1024, 256]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_graphs": 1}, "max_graphs is 1, but the balanced strategy needs 2"),
        ({"max_graphs": 50, "bucket_strategy": "exponential"}, "needs 128"),
        ({"bucket_file": "f", "bucket_strategy": "linear"}, "not both"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(values, message):
    with pytest.raises(StartupError, match=message):
        build_buckets(BucketSettings.parse(values), LIMITS)
