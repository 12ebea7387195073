"""The built package, the files that run the checks, and the page for vLLM's users."""

import re
import subprocess
import sys
import zipfile

import typer
import yaml

from gaudi_serve.cli import app
from gaudi_serve.scheduler import Scheduler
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


def test_the_page_for_vllms_users_knows_what_we_have_and_lack():
    serve = typer.main.get_command(app).commands["serve"]
    ours = {flag for parameter in serve.params for flag in parameter.opts}
    ours |= set(re.findall(r"# TYPE (\S+)", Scheduler().metrics().decode()))
    names = re.compile(r"`(--[a-z-]+|vllm:\w+|gaudi_serve_\w+)")
    present, absent = set(), set()
    for line in (ROOT / "docs/from-vllm.md").read_text().splitlines():
        if line.startswith("#"):
            is_shared = "same name" in line
        first_cell, _, rest = line.partition(" | ") if line.startswith("|") else ("", "", line)
        (present if is_shared else absent).update(names.findall(first_cell))
        present.update(names.findall(rest))
    assert {"--port", "--workers"} <= present <= ours
    assert "--enforce-eager" in absent
    assert not absent & ours
