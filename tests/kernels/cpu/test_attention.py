"""Attention equals the portable one, and gives a token the same bits however it is batched."""

import numpy as np
import psutil
import pytest
import torch

from gaudi_serve.kernels.cpu.device import CpuDevice
from gaudi_serve.kernels.interface import AttentionSpec, NormWeights, Rotary
from gaudi_serve.kernels.registry import DeviceError
from tests.support.cpu_rig import Rig, assert_close, batch_of, both_rigs, options_for, randn

LENGTH = 600  # more than two spans


def spec_of(heads=4, kv_heads=2, size=32, pairs=None, normed=False, **extras):
    angles = torch.randn(1024, size // 2 if pairs is None else pairs)
    rotary = Rotary(angles.cos(), angles.sin()) if angles.numel() else None
    norms = [NormWeights(randn(size), 1e-5) if normed else None for _ in range(2)]
    return AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, *norms, **extras)


def table_for(spec):
    return randn(LENGTH, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)


def builder(spec, num_blocks):
    def build(kernels):
        attention = kernels.attention(spec)
        attention.allocate(num_blocks)
        return attention

    return build


def in_chunks(rig, token_ids, sizes, blocks, start=0):
    results = []
    for size in sizes:
        results.append(rig(batch_of([(token_ids[start : start + size], start)], [blocks])))
        start += size
    return torch.cat(results)


SPECS = {
    "plain": ({}, 32),
    "wide blocks": ({"heads": 3, "kv_heads": 1, "size": 64}, 128),
    "odd sizes": ({"heads": 5, "kv_heads": 5, "size": 22, "pairs": 5, "normed": True}, 7),
    "narrow panels": ({"heads": 14, "kv_heads": 2, "size": 80, "pairs": 0}, 48),
    "window": ({"window": 70, "softcap": 2.0}, 32),
    "one-token blocks": ({"size": 6, "window": 1}, 1),
}


@pytest.mark.parametrize("name", SPECS)
def test_any_chunks_equal_portable_and_each_other(dtype, name):
    fields, block_size = SPECS[name]
    spec, blocks = spec_of(**fields), np.random.default_rng(0).permutation(LENGTH // block_size + 1)
    options = options_for(dtype, block_size=block_size)
    ours, portable = both_rigs(options, table_for(spec), builder(spec, len(blocks)))
    whole = in_chunks(ours, range(LENGTH), [LENGTH], blocks)
    assert_close(whole, in_chunks(portable, range(LENGTH), [LENGTH], blocks), dtype)
    for sizes in (
        [1, 1, 3, 249, 1, 1, 1, 1, 37, 216, 1, 1, 86, 1],
        [250, 5, 3, 245, 16, 17, 2, 62],
    ):
        assert torch.equal(in_chunks(ours, range(LENGTH), sizes, blocks[::-1]), whole)


@pytest.mark.parametrize(
    "offsets", [(900, 900, 900), (-900, -900, -900), (40, 44, 46), (-25, -31, -28), (0, 300, -300)]
)
def test_scores_far_from_zero(offsets):
    """Each span's scores lie around its offset, so some or all of them need a level."""
    spec, blocks = spec_of(heads=1, kv_heads=1, pairs=0), range(20)
    table = table_for(spec)
    table[:, 0], table[:, 32] = 1 / spec.scale, torch.tensor(offsets)[torch.arange(LENGTH) // 256]
    ours, _ = both_rigs(options_for(torch.float32, block_size=32), table, builder(spec, 20))
    whole = in_chunks(ours, range(LENGTH), [LENGTH], blocks)
    query, key, value = table.double()[None].split(32, -1)
    exact = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    assert_close(whole, exact[0].float(), torch.float32, slack=30)  # a score's own rounding
    assert torch.equal(in_chunks(ours, range(LENGTH), [250, 1, 9, 1, 338, 1], blocks), whole)


def test_the_rounding_of_a_lone_weight_cancels():
    spec = spec_of(heads=1, kv_heads=1, window=1)
    table = table_for(spec).bfloat16()
    rig = Rig(CpuDevice, options_for(torch.bfloat16, block_size=32), table, builder(spec, 4))
    actual = in_chunks(rig, range(100), [100], range(4))
    torch.testing.assert_close(actual, table[:100, -32:].float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("size", "block_size"), [(32, 32), (22, 7)])
def test_fp8_cache(dtype, size, block_size):
    spec, blocks = spec_of(size=size, pairs=0), range(50)
    table = table_for(spec)
    table[5, -size:] *= 1024  # saturates
    table[:5, -size:] /= 128  # subnormal
    options = options_for(dtype, block_size=block_size, cache_dtype=torch.float8_e4m3fn)
    rigs = both_rigs(options, table, builder(spec, 50))
    ours, portable = (in_chunks(rig, range(300), [290, 1, 9], blocks) for rig in rigs)
    assert_close(ours[:5, -size:], portable[:5, -size:], dtype)
    assert_close(ours, portable, dtype)


def test_the_cache_is_resident_before_its_first_use():
    attention = CpuDevice(options_for(torch.float32)).kernels.attention(spec_of())
    before = psutil.Process().memory_info().rss
    attention.allocate(4000)
    assert psutil.Process().memory_info().rss - before > 0.9 * attention._cache.data.nbytes


def test_sharing_a_prefix_changes_no_bit(dtype):
    spec = spec_of()
    rig = Rig(CpuDevice, options_for(dtype, block_size=32), table_for(spec), builder(spec, 400))
    in_chunks(rig, range(LENGTH), [512], range(16))
    # More rows than one visit takes. They share two spans, one, one and a half, or none.
    num_shared_blocks = [16] * 18 + [8, 8, 12, 0]
    tables, chunks = [], []
    for index, num_shared in enumerate(num_shared_blocks):
        tables.append([*range(num_shared), *range(17 * index + 16 + num_shared, 17 * index + 33)])
        start, length = 32 * num_shared, 513 + index
        in_chunks(rig, (np.arange(LENGTH) + index) % LENGTH, [length - start], tables[-1], start)
        chunks.append(([index], length))
    together = rig(batch_of(chunks, tables))
    inputs = rig.device._inputs
    assert inputs.num_visits[0] == 3 + 2 + 4 + len(chunks)  # first spans, second spans, the rest
    alone = [rig(batch_of([chunk], [table])) for chunk, table in zip(chunks, tables, strict=True)]
    assert torch.equal(together, torch.cat(alone))

    # With guesses: the third would overfill the first two's visit, but the fourth fits.
    chunks = [(range(size), 513) for size in (9, 5, 4, 1)]
    together = rig(batch_of(chunks, tables[:4]))
    assert inputs.num_visits[0] == 2 + 2 + len(chunks)
    alone = [rig(batch_of([chunk], [table])) for chunk, table in zip(chunks, tables, strict=False)]
    assert torch.equal(together, torch.cat(alone))


def test_the_last_layer_computes_just_the_outputs(dtype):
    spec = spec_of()
    rig = Rig(CpuDevice, options_for(dtype), table_for(spec), builder(spec, 12))
    chunks, tables = [(range(50), 0), ([3], 0), (range(9, 49), 0)], np.arange(12).reshape(3, 4)
    everything = rig(batch_of(chunks, tables))
    for outputs in ([], [49, 50], [0, 20, 90]):
        assert torch.equal(rig(batch_of(chunks, tables, outputs=outputs)), everything[outputs])


@pytest.mark.parametrize("narrow_cache", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("size", "block_size"), [(32, 32), (22, 7)])
def test_a_value_that_is_not_finite_stays_in_its_sequence(
    dtype, narrow_cache, poison, size, block_size
):
    spec = spec_of(size=size)
    table = table_for(spec)
    table[100:] = poison
    cache_dtype = torch.float8_e4m3fn if narrow_cache else dtype
    options = options_for(dtype, block_size=block_size, cache_dtype=cache_dtype)
    rig = Rig(CpuDevice, options, table, builder(spec, 10))
    even, odd = range(0, 10, 2), range(1, 10, 2)
    clean = in_chunks(rig, range(11), [10, 1], even)
    mixed = rig(batch_of([(range(100, 130), 0), (range(10), 0)], [odd, even]))
    assert torch.equal(mixed[30:], clean[:10])
    assert rig(batch_of([([0], 30)], [odd])).isnan().all()
    assert torch.equal(in_chunks(rig, range(11), [10, 1], odd), clean)


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(DeviceError, match="block_size of up to 256"):
        CpuDevice(options_for(torch.float32, block_size=512))
    with pytest.raises(DeviceError, match="heads of up to 512"):
        CpuDevice(options_for(torch.float32)).kernels.attention(spec_of(size=1024))
