"""Each family through the real HPU device, under the double, against transformers."""

import pytest
import torch

from gaudi_serve.kernels.hpu import plugin
from tests.support.device_check import check_case
from tests.support.gaudi import gaudi_machine
from tests.support.model_cases import CASES

# Tracing takes a second or two. The other cases take no path that these and the self-test do not,
# so they go through the bridge's ops untraced.
TRACED = {"gemma2", "gpt2", "phi3", "qwen2", "qwen3_moe", "adapter_on_int8"}


@pytest.fixture(scope="module", autouse=True)
def _machine(tmp_path_factory):
    """One for all, so that the cases share the graphs that they can."""
    with gaudi_machine(tmp_path_factory.mktemp("gaudi"), name="GAUDI3"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_equals_transformers(name, tmp_path):
    with torch.compiler.set_stance("default" if name in TRACED else "force_eager"):
        check_case(CASES[name](tmp_path), plugin.load())
