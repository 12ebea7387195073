import pytest

from gaudi_serve import Pipeline
from tests.support.api import TINY_ENGINE
from tests.support.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


@pytest.fixture(scope="session")
def _pipeline(folder):
    with Pipeline(folder, **TINY_ENGINE) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(_pipeline):
    _pipeline.finish_chat()
    return _pipeline
