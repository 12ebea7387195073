"""Linear layers, experts, norms and embeddings equal the portable ones, on every tile."""

import numpy as np
import pytest
import torch

from gaudi_serve.kernels.cpu.device import CpuDevice
from gaudi_serve.kernels.cpu.matrices import pack
from gaudi_serve.kernels.cpu.numbers import FLOAT32
from gaudi_serve.kernels.interface import ExpertWeights, LinearWeights, LowRank, NormWeights
from gaudi_serve.kernels.portable.device import PortableDevice
from tests.support.cpu_rig import (
    Rig,
    all_rows,
    assert_close,
    batch_of,
    both_rigs,
    options_for,
    randn,
)

ROW_COUNTS = (*range(1, 10), 17, 32, 33, 47, 131)


def check(dtype, width, build, row_counts=ROW_COUNTS, **extras):
    ours, portable = both_rigs(options_for(dtype), randn(max(row_counts), width), build)
    for count in row_counts:
        batch = all_rows(count, **extras)
        assert_close(ours(batch), portable(batch), dtype)


def check_linear(dtype, weights, **extras):
    check(dtype, weights.weight.shape[1], lambda kernels: kernels.linear(weights), **extras)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 50), (96, 64), (70, 1600)])
def test_linear(dtype, outputs, inputs):
    check_linear(dtype, LinearWeights(randn(outputs, inputs), randn(outputs)))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation(dtype, activation, gated):
    check_linear(dtype, LinearWeights(randn(2 * 43, 64), randn(2 * 43), activation, gated))


@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.parametrize("depth", [1, 2])  # at 1 the product reads what it is added to
def test_a_product_is_added_to_the_residual(dtype, depth, scale):
    weights = LinearWeights(randn(70, 70) / 8, randn(70))

    def build(kernels):
        linear = kernels.linear(weights)

        def layer(x, inputs):
            update = x
            for _ in range(depth):
                update = linear(update, inputs)
            return kernels.add(x, update, scale)

        return layer

    check(dtype, 70, build)


@pytest.mark.parametrize(("inputs", "num_groups"), [(61, 1), (128, 2), (30, 5)])
@pytest.mark.parametrize("narrow", [torch.int8, torch.float8_e4m3fn])
def test_eight_bit_weights(dtype, narrow, inputs, num_groups):
    codes = torch.randint(256, (45, inputs), dtype=torch.uint8)
    codes[codes % 128 == 127] = 0  # FP8's NaNs
    weights = LinearWeights(codes.view(narrow), scales=randn(45, num_groups))
    check_linear(dtype, weights, row_counts=(1, 5, 40))


@pytest.mark.parametrize("narrow", [torch.int8, torch.float8_e4m3fn])
def test_eight_bit_weights_stay_eight_bit(narrow):
    weight = torch.zeros(64, 128).to(narrow)
    assert pack(weight, FLOAT32, scales=torch.ones(64, 1)).words.nbytes == weight.numel()


def test_adapters_in_any_order(dtype):
    adapters = LowRank(randn(3, 7, 64) / 8, randn(3, 2 * 40, 7))
    weights = LinearWeights(randn(2 * 40, 64), None, "silu", True, adapters=adapters)
    choices = np.random.default_rng(0).choice([-1, 0, 1, 2], 300, p=[0.1, 0.6, 0.1, 0.2])
    check_linear(dtype, weights, row_counts=[300], adapters=choices, outputs=range(0, 300, 7))
    check_linear(dtype, weights, row_counts=[300], adapters=choices)


@pytest.mark.parametrize("share", [0, 0.0002, 0.5])
def test_packing_loses_no_bit(dtype, share):
    """Tiny weights are escapes, and a matrix with too many stays plain."""
    weight = (randn(70, 512) + 0.01) * 2.0 ** torch.randint(-20, 20, (70, 1))
    weight = weight.bfloat16().float()
    weight[torch.rand(weight.shape) < share] = 0
    weight[torch.rand(weight.shape) < share] = 2.0**-100
    rig = Rig(
        CpuDevice, options_for(dtype), torch.eye(512), lambda k: k.linear(LinearWeights(weight))
    )
    assert torch.equal(rig(all_rows(512)), weight.T)
    assert torch.equal(rig(all_rows(3)), weight.T[:3])


def test_bfloat16_weights_take_twelve_bits():
    weight = randn(256, 1024).bfloat16()
    assert pack(weight, FLOAT32).words.nbytes < 0.78 * weight.nbytes


def test_a_row_gets_the_same_bits_in_any_company(dtype):
    weights = LinearWeights(randn(64, 1600), randn(64))
    rig = Rig(CpuDevice, options_for(dtype), randn(200, 1600), lambda k: k.linear(weights))
    crowd = rig(all_rows(200))
    for count in ROW_COUNTS:
        assert torch.equal(rig(all_rows(count)), crowd[:count])


def mixture(renormalize, width=50):
    ups = [LinearWeights(randn(2 * 32, width) / 8, None, "silu", True) for _ in range(5)]
    downs = [LinearWeights(randn(width, 32)) for _ in range(5)]
    return ExpertWeights(randn(5, width) / 4, 2, renormalize, ups, downs)


@pytest.mark.parametrize("renormalize", [False, True])
def test_experts(dtype, renormalize):
    weights = mixture(renormalize)
    check(dtype, 50, lambda kernels: kernels.experts(weights), (1, 9, 400))


def test_an_expert_that_nobody_chose_is_not_read():
    weights, table = mixture(True), randn(20, 50).abs()
    weights.router[3] = -1
    expected = Rig(PortableDevice, options_for(torch.float32), table, lambda k: k.experts(weights))
    ours = Rig(CpuDevice, options_for(torch.float32), table, lambda k: k.experts(weights))
    for matrix in (ours.operation._ups[3], ours.operation._downs[3]):
        matrix.starts.flags.writeable = True
        matrix.starts[:] = 0  # a read would crash
    assert_close(ours(all_rows(20)), expected(all_rows(20)), torch.float32)


@pytest.mark.parametrize("width", [5, 64, 77])
@pytest.mark.parametrize("centered", [False, True])
def test_residual_and_norm(dtype, width, centered):
    weights = NormWeights(randn(width), 1e-3, randn(width) if centered else None, centered)
    update = LinearWeights(randn(width, width), randn(width) + 3)

    def build(kernels):
        norm, linear = kernels.norm(weights), kernels.linear(update)
        return lambda x, inputs: norm(kernels.add(x, linear(x, inputs), 0.25), inputs)

    check(dtype, width, build, (1, 19))


def test_embedding_with_scale_and_positions(dtype):
    table, positions = randn(30, 21), randn(40, 21)

    def build(kernels):
        embed = kernels.embedding(table, 1.5, positions)
        return lambda _, inputs: embed(inputs)

    ours, portable = both_rigs(options_for(dtype), table, build)
    batch = batch_of([([29, 0, 4], 37), ([7], 0)], [[0, 1, 2], [3, 4, 5]])
    assert_close(ours(batch), portable(batch), dtype)
