import os
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT

# What each prints, whatever the model says.
OUTPUTS = {
    "many_requests.py": r"(What is the capital of (France|Japan|Kenya|Peru).*){4}",
    "offline.py": r"The capital of France is.+Water boils at.+",
    "stream_chat.py": r"\S",
    "structured_output.py": r"Review\(sentiment='\w+', would_return=(True|False)\)",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(path, server, model):
    done = subprocess.run(
        [sys.executable, path, model],
        env=os.environ | {"OPENAI_API_KEY": server.api_key},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.search(OUTPUTS[path.name], done.stdout, re.DOTALL), done.stdout
