"""Each family through the real HPU device, under the double, against transformers."""

import pytest

from gaudi_serve.kernels.hpu import plugin
from tests.support.device_check import check_case
from tests.support.gaudi import gaudi_machine
from tests.support.model_cases import CASES


@pytest.fixture(scope="module", autouse=True)
def _machine(tmp_path_factory):
    """One for all, so that cases share the graphs that they can."""
    with gaudi_machine(tmp_path_factory.mktemp("gaudi"), name="GAUDI3"):
        yield


@pytest.mark.parametrize("name", CASES)
def test_equals_transformers(name, tmp_path):
    check_case(CASES[name](tmp_path), plugin.load())
