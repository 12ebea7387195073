from contextlib import ExitStack

import pytest

from tests.support.checkpoints import save_checkpoint
from tests.support.network import Namespace
from tests.support.server import run_server

# The name must stay text in a page, a metric's label and a query.
NAME = '<img src="x" onerror="alert(1)"> tiny\\é'


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def namespace():
    return Namespace()


@pytest.fixture(scope="package")
def _server(model, namespace):
    flags = ["--port", 8000, "--device", "portable", "--ingress-replicas", 2]
    flags += ["--api-key", "secret", "--served-model-name", NAME]
    with ExitStack() as stack:
        with namespace.entered():
            server = stack.enter_context(run_server(model, *flags))
        yield server


@pytest.fixture
def server(_server, namespace):
    """At the default address, in a network namespace with no way out, which the test shares."""
    with namespace.entered():
        yield _server
