"""Paged attention on random schedules, against attention over each whole sequence."""

from random import Random

import numpy as np
import pytest
import torch

from gaudi_serve.kernels.interface import AttentionSpec, Batch, DeviceOptions, Shape
from gaudi_serve.kernels.portable.device import PortableDevice

FP8 = torch.float8_e4m3fn
BLOCK_SIZE, BLOCKS_EACH, NUM_SEQUENCES = 4, 6, 3
LENGTH = BLOCK_SIZE * BLOCKS_EACH
PREFILL, DECODE = Shape("prefill", 32, 20), Shape("decode", 4, 20)


class Rig:
    def __init__(self, cache_dtype=torch.float32, **fields):
        options = DeviceOptions(torch.float32, cache_dtype, BLOCK_SIZE, LENGTH, 4, 32, "attention")
        self.device = PortableDevice(options)
        self.spec = AttentionSpec(4, 2, 8, scale=0.5, rotary=None, **fields)
        self.attention = self.device.kernels.attention(self.spec)
        self.attention.allocate(NUM_SEQUENCES * BLOCKS_EACH)
        blocks = np.random.default_rng(0).permutation(NUM_SEQUENCES * BLOCKS_EACH)
        self.tables = blocks.reshape(NUM_SEQUENCES, -1).astype(np.int32)

    def step(self, qkv, chunks, shape):
        """Each sequence's results at the positions that `chunks` gives it."""
        positions = np.concatenate(list(chunks.values()), dtype=np.int32)
        lengths = list(map(len, chunks.values()))
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        batch = Batch(*[positions] * 4, starts, self.tables[list(chunks)], starts[1:] - 1)
        x = torch.randn(shape.num_tokens, qkv.shape[-1])
        x[: len(positions)] = torch.cat([qkv[i, chunk] for i, chunk in chunks.items()])
        hidden = self.device.run(lambda inputs: self.attention(x, inputs), batch, shape)
        return dict(zip(chunks, hidden.states[: len(positions)].split(lengths), strict=True))

    def run(self, qkv, seed):
        random, results = Random(seed), [[] for _ in qkv]
        while running := [i for i, rows in enumerate(results) if len(rows) < LENGTH]:
            shape = random.choice([PREFILL, DECODE])
            chunks = {
                i: range(len(results[i]), LENGTH)[: 1 if shape is DECODE else random.randint(1, 9)]
                for i in random.sample(running, random.randint(1, len(running)))
            }
            for i, rows in self.step(qkv, chunks, shape).items():
                results[i] += rows
        return torch.stack([torch.stack(rows) for rows in results])

    def whole(self, qkv):
        spec, cache_dtype = self.spec, self.device.options.cache_dtype
        q, k, v = qkv.unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        k, v = (x.to(cache_dtype).float().repeat_interleave(2, 1) for x in (k, v))
        scores = q @ k.mT * spec.scale
        if spec.softcap:
            scores = (scores / spec.softcap).tanh() * spec.softcap
        seen = torch.ones(LENGTH, LENGTH).tril().triu(1 - (spec.window or LENGTH))
        return ((scores + seen.log()).softmax(-1) @ v).transpose(1, 2).flatten(2)


def random_qkv(seed):
    return torch.randn(NUM_SEQUENCES, LENGTH, 64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "fields",
    [{}, {"window": 1}, {"window": 6}, {"softcap": 2.0, "window": 9}, {"cache_dtype": FP8}],
    ids=str,
)
def test_any_schedule_gives_the_whole_sequences_result(fields, seed):
    rig, qkv = Rig(**fields), random_qkv(seed)
    torch.testing.assert_close(rig.run(qkv, seed), rig.whole(qkv), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -1e30])
def test_an_overflow_reaches_no_neighbour_and_no_later_owner_of_the_block(poison, seed):
    rig, qkv = Rig(), random_qkv(seed)
    poisoned = qkv.clone()
    poisoned[1, 2::3, seed::7] = poison
    result = rig.run(poisoned, seed)
    assert not result[1, 2::3].isfinite().any()
    torch.testing.assert_close(result[::2], rig.whole(qkv)[::2], atol=1e-5, rtol=0)
    torch.testing.assert_close(rig.run(qkv, seed + 1), rig.whole(qkv), atol=1e-5, rtol=0)


def test_an_overflow_reaches_the_end_of_its_chunk_even_past_a_window():
    qkv = random_qkv(0)
    qkv[0, 1, 0] = torch.nan
    result = Rig(window=2).step(qkv, {0: range(9)}, PREFILL)[0]
    assert result.isfinite().all(-1).tolist() == [True] + [False] * 8


def test_rows_may_share_a_prefix():
    rig, qkv = Rig(), random_qkv(0)
    qkv[1, :8], rig.tables[1, :2] = qkv[0, :8], rig.tables[0, :2]
    rig.step(qkv, {0: range(8)}, PREFILL)
    for position, shape in ((8, PREFILL), (9, DECODE)):
        result = rig.step(qkv, dict.fromkeys((0, 1), range(position, position + 1)), shape)
        torch.testing.assert_close(torch.cat(list(result.values())), rig.whole(qkv)[:2, position])


def test_an_fp8_cache_saturates():
    qkv = torch.full((1, 1, 64), 1000.0)
    assert set(Rig(FP8).step(qkv, {0: range(1)}, DECODE)[0].flatten().tolist()) == {448}


def test_a_batch_past_its_shape_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        Rig().step(random_qkv(0), {0: range(9, 10)}, Shape("decode", 1, 2))
