"""The ranks' shares add up to the whole model. Here each rank is a thread on portable kernels."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from gaudi_serve.kernels.portable.device import PortableDevice
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder
from tests.support.device_check import assert_equals_reference, open_device, run_sequences
from tests.support.loading import linear_weights, load, open_checkpoint
from tests.support.model_cases import CASES


class Ranks:
    def __init__(self, checkpoint, num_ranks):
        self.barrier = Barrier(num_ranks, timeout=60)
        self.terms = [None] * num_ranks
        self.devices = [open_device(checkpoint, PortableDevice) for _ in range(num_ranks)]
        self.decoders = []
        for rank, device in enumerate(self.devices):
            device.kernels.all_reduce = lambda x, rank=rank: self.all_reduce(rank, x)
            decoder = Decoder(checkpoint, device.kernels, rank=rank, num_ranks=num_ranks)
            self.decoders.append(decoder)

    def all_reduce(self, rank, x):
        self.terms[rank] = x
        self.barrier.wait()
        total = sum(self.terms)
        self.barrier.wait()
        return total

    def __call__(self, inputs):
        run = torch.inference_mode()(lambda decoder: decoder(inputs))
        with ThreadPoolExecutor(len(self.decoders)) as pool:
            first, *others = pool.map(run, self.decoders)
        assert all(torch.equal(first, other) for other in others)
        return first


@pytest.mark.parametrize(
    ("name", "num_ranks"),
    [
        ("granite", 2),  # biases, and a scaled residual
        ("qwen3", 4),  # two ranks to each KV head
        ("phi3", 4),  # fused modules
        ("gemma2", 2),  # norms after the sum
        ("gpt2", 2),
        ("odd_experts", 3),
        ("stacked_experts", 2),
        ("int8_packed_groups", 4),
        ("int8_packed_odd", 3),  # shares that end within a packed word
        ("fp8_ragged_blocks", 2),  # and within a block
        ("fp8_blocks", 4),
        ("int8_at_load", 2),
        ("mixed_adapters", 4),
        ("adapters_on_fused_modules", 2),
    ],
)
def test_ranks_together_equal_the_reference(tmp_path, name, num_ranks):
    case = CASES[name](tmp_path)
    checkpoint = Checkpoint.open(case.settings)
    ranks = Ranks(checkpoint, num_ranks)
    attentions = [attention for decoder in ranks.decoders for attention in decoder.attentions]
    head = ranks.decoders[0].head
    sequences = run_sequences(checkpoint, ranks.devices[0], ranks, attentions, head)
    assert_equals_reference(case, sequences)


def test_a_rank_keeps_only_its_share(tiny_llama):
    whole = load(open_checkpoint(tiny_llama))
    half = load(open_checkpoint(tiny_llama), rank=1, num_ranks=2)
    for ours, all_ranks in zip(linear_weights(half), linear_weights(whole), strict=True):
        assert 2 * ours.weight.untyped_storage().nbytes() == all_ranks.weight.nbytes
    half.head.assert_not_called()
