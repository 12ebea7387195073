"""A fault planted in the real HPU device, for each check that the double makes."""

import os
import subprocess
import sys

import pytest
import torch

from gaudi_serve.doctor.rig import make_batch
from gaudi_serve.kernels.hpu import plugin
from gaudi_serve.kernels.interface import DeviceOptions, LinearWeights, NormWeights, Shape
from tests.support.gaudi import gaudi_environment

OPTIONS = DeviceOptions(torch.bfloat16, torch.bfloat16, 128, 256, 4, 16, "faults")
SHAPE = Shape("prefill", 8, 0)


@pytest.fixture
def device(card):
    return plugin.load()(OPTIONS)


@pytest.fixture
def violation(card):
    from habana_frameworks import Violation

    return lambda message: pytest.raises(Violation, match=message)


def build_model(device, is_compiled=True):
    kernels = device.kernels
    embed = kernels.region(kernels.embedding(torch.randn(512, 8)))
    norm = kernels.norm(NormWeights(torch.ones(8), 1e-5))
    norm = kernels.region(norm) if is_compiled else norm
    return lambda inputs: norm(embed(inputs), inputs)


def run(device, model, shape=SHAPE):
    return device.run(model, make_batch([range(3)], 128), shape).states


def fused_norm(*args, **kwargs):
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    return FusedRMSNorm.apply(*args, **kwargs)


def branch_on_a_value(x, weight, eps):
    return x if x.sum() > 0 else -x


def reduce_in_place(x, weight, eps):
    torch.distributed.all_reduce(x)
    return x


def write_after_reading(x, weight, eps):
    first = x.index_select(0, weight[:1].long())
    return x.index_copy_(0, weight[:1].long(), first) * 2


HOST_TENSOR = torch.ones(8)
FAULTY_NORMS = {
    "a graph break": branch_on_a_value,
    "(?s)a graph break.*all_reduce": reduce_in_place,
    "reads back to the host": lambda x, weight, eps: x * weight[0].item(),
    "drops index from": lambda x, weight, eps: x[weight.long()],
    "drops nonzero from": lambda x, weight, eps: x + weight.nonzero().sum(),
    "copies a whole cache": write_after_reading,
    "its literal NaN": lambda x, weight, eps: x + torch.nan,
    "erfinv.* is not known to compile": lambda x, weight, eps: x.erfinv(),
    "needs 64 bits": lambda x, weight, eps: x + weight.long() * 2**40,
    "float64, which the card does not have": lambda x, weight, eps: x.double(),
    "comes from the host": lambda x, weight, eps: x * HOST_TENSOR,
    "takes three axes": lambda x, weight, eps: fused_norm(x, weight.to(x.dtype), eps),
    "takes one dtype": lambda x, weight, eps: fused_norm(x[None], weight, eps),
    "(?s)a graph break.*apply": lambda x, weight, eps: fused_norm(x[None], weight, eps=eps),
}


def test_the_device_as_it_is_passes(device):
    states = run(device, build_model(device)).cpu().float()
    assert states[:3].square().mean(-1).tolist() == pytest.approx([1, 1, 1], abs=0.02)


@pytest.mark.parametrize("message", FAULTY_NORMS)
def test_a_faulty_kernel_is_caught(message, device, violation):
    device.backend.rms_norm = FAULTY_NORMS[message]
    with violation(message):
        run(device, build_model(device))


def test_a_shape_unseen_in_warm_up_is_caught(card, device, violation):
    model = build_model(device)
    run(device, model)
    card.is_warm = True
    run(device, model)
    with violation("unseen in warm-up"):
        run(device, model, Shape("prefill", 4, 0))


def test_an_eager_op_is_caught(device, violation):
    with violation("from an eager op"):
        run(device, build_model(device, is_compiled=False))


def test_the_host_sees_a_result_only_after_it_waits(device, violation):
    states = run(device, build_model(device))
    with violation("NumPy cannot read"):
        states.numpy()
    copy = states.to("cpu", non_blocking=True)
    before = copy.clone()
    device.backend.synchronize()
    assert torch.equal(copy, states.cpu())
    assert not torch.equal(copy, before)


def test_full_range_fp8_on_gaudi_2_is_caught(device, violation):
    weight = torch.full((2, 2), 448).to(torch.float8_e4m3fn)
    weights = LinearWeights(weight, scales=torch.ones(2, 1))
    device.kernels.linear(weights)
    device.backend.max_fp8 = 448
    with violation("not finite in GAUDI2"):
        device.kernels.linear(weights)


def test_a_wrong_import_order_is_caught(tmp_path):
    script = (
        "import torch; from gaudi_serve.kernels.hpu import plugin; plugin.prepare();"
        "from habana_frameworks.torch import hpu; hpu.init()"
    )
    environment = os.environ | gaudi_environment(tmp_path)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"PT_HPU_LAZY_MODE must be set before torch loads" in result.stderr
