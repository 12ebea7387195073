import pytest

from tests.support.api import real_api, scripted_api
from tests.support.checkpoints import load_reference, save_adapter, save_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=2048)


@pytest.fixture(scope="session")
def adapter(folder, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), folder)


@pytest.fixture(scope="session")
def reference(folder):
    return load_reference(folder)


@pytest.fixture(scope="session")
def api(folder):
    """A tiny random model behind the routes."""
    with real_api(folder) as api:
        yield api


@pytest.fixture(scope="session")
def _scripted(folder):
    with scripted_api(folder) as api:
        yield api


@pytest.fixture
def scripted(_scripted):
    """The routes over an engine that says what the test tells it to."""
    _scripted.engine.__init__(_scripted.checkpoint)
    return _scripted
