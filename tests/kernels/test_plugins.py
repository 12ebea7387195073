import subprocess
import sys
from pathlib import Path

import pytest

from gaudi_serve.kernels.registry import DeviceError, find_device
from tests.support.checkpoints import load_reference, reference_greedy, save_checkpoint
from tests.support.server import run_server

PACKAGE = Path(__file__).parents[1] / "support" / "tiny_device"


def test_a_device_from_another_package_is_installed_and_served_from(tmp_path):
    site, model = tmp_path / "site", save_checkpoint(tmp_path / "model")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, PACKAGE], check=True)
    flags = ("--device", "tiny", "--dtype", "float32")
    with run_server(model, *flags, env={"PYTHONPATH": str(site)}) as server:
        body = {"model": server.model, "prompt": [5, 6, 7], "max_tokens": 12, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        [choice] = server.http.post("/v1/completions", json=body).json()["choices"]
        assert 'block_size="7"' in server.http.get("/metrics").text
    assert choice["token_ids"] == reference_greedy(load_reference(model), [5, 6, 7], 12)


def test_an_unknown_device_is_refused_with_the_choices():
    with pytest.raises(DeviceError, match="choose one of auto, cpu, cuda, hpu, portable"):
        find_device("tiny")
