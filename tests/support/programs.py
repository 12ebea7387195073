"""System programs that some tests need. `.ci/run` installs them all."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def require(name):
    """The program's path, in this Python's environment or on PATH. Without it, the test skips."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which(name, path=folders) or pytest.skip(f"{name} is not installed")
