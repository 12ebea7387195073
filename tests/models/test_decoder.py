"""Each family and variation equals transformers, or PEFT, on both sets of CPU kernels."""

import pytest

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.kernels.registry import find_device
from gaudi_serve.models.families import FAMILIES
from tests.support import model_cases
from tests.support.checkpoints import load_reference
from tests.support.device_check import check_case
from tests.support.model_cases import CASES, Case

on_each_device = pytest.mark.parametrize("device", ["portable", "cpu"])


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return CASES[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture(
    scope="module",
    params=[
        "openai-community/gpt2",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.slow),
    ],
)
def published(request):
    return Case(ModelSettings(model=request.param), load_reference(request.param))


def test_every_family_has_a_case():
    assert model_cases.FAMILIES.keys() == FAMILIES.keys()


@on_each_device
def test_tiny_checkpoint_equals_its_reference(case, device):
    check_case(case, find_device(device)[1].load())


@on_each_device
def test_published_checkpoint_equals_transformers(published, device):
    check_case(published, find_device(device)[1].load(), tolerance=1e-3)
