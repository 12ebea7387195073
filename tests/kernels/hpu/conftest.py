import pytest

from tests.support.gaudi import gaudi_machine


@pytest.fixture
def card(tmp_path):
    with gaudi_machine(tmp_path / "gaudi") as card:
        yield card
