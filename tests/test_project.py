"""The built package, and the files that run the checks."""

import subprocess
import sys
import zipfile

import yaml

from tests.support.programs import require
from tests.support.server import ROOT


def test_a_wheel_built_from_the_sdist_has_every_file(tmp_path):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(command, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())

    files = [path for path in ROOT.glob("gaudi_serve/**/*.*") if "__pycache__" not in path.parts]
    packaged = {name for name in names if ".dist-info/" not in name}
    assert packaged == {path.relative_to(ROOT).as_posix() for path in files}
    assert {"gaudi_serve/py.typed", "gaudi_serve/cluster/page/static/index.html"} <= packaged
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_actionlint_accepts_the_workflows():
    workflows = sorted(ROOT.glob(".github/workflows/*"))
    config = ["-config-file", ROOT / ".github/actionlint.yaml"]
    assert subprocess.run([require("actionlint"), *config, *workflows]).returncode == 0


def test_forks_need_no_secret_and_no_stranger_reaches_a_card():
    for path in ROOT.glob(".github/workflows/*"):
        text = path.read_text()
        assert "secrets." not in text
        if "self-hosted" in text:
            assert list(yaml.load(text, yaml.BaseLoader)["on"]) == ["workflow_dispatch"]
