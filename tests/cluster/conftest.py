import pytest

from tests.support.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2048)
