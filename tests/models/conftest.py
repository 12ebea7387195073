import shutil

import pytest

from tests.support.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A Llama checkpoint that the test may change."""
    return shutil.copytree(tiny_llama, tmp_path / "model")
