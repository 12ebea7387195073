"""Finding a card and opening it, and what a user is told when that cannot be done."""

import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from typer.testing import CliRunner

from gaudi_serve.cli import app
from gaudi_serve.kernels.hpu import plugin
from gaudi_serve.kernels.interface import DeviceOptions
from gaudi_serve.kernels.registry import DeviceError, find_device
from tests.support.gaudi import gaudi_environment, gaudi_machine

OPTIONS = DeviceOptions(torch.bfloat16, torch.bfloat16, 128, 256, 4, 16, "model")


def open_device(**changes):
    return plugin.load()(replace(OPTIONS, **changes))


@contextmanager
def held_by_another(folder, module):
    with (folder / f"card{module}").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def run_doctor(folder, *flags, **machine):
    command = [sys.executable, "-m", "gaudi_serve", "doctor", *flags]
    environment = os.environ | gaudi_environment(folder, **machine)
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_finding_a_device_does_not_import_torch(tmp_path):
    script = (
        "import sys; from gaudi_serve.kernels.registry import find_device;"
        "name, plugin = find_device('auto'); plugin.prepare();"
        "print(name, plugin.count(), 'torch' in sys.modules)"
    )
    environment = os.environ | gaudi_environment(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["hpu", "2", "False"]


@pytest.mark.parametrize(
    ("modules", "variables", "opened"),
    [
        ((0, 1, 2), {}, 0),
        ((0, 1, 2), {"HABANA_VISIBLE_MODULES": "2"}, 2),
        ((0, 1, 2), {"HLS_MODULE_ID": "1"}, 1),
        ((0, 1, 2), {"HABANA_VISIBLE_MODULES": "2", "HLS_MODULE_ID": "1"}, 2),
        ((4, 5), {"HABANA_VISIBLE_MODULES": "5"}, 5),
        ((4, 5), {"HABANA_VISIBLE_MODULES": "1"}, 5),  # Ray counts from 0
        ((1, 2), {"HABANA_VISIBLE_MODULES": "0"}, 2),
        ((1, 2), {"HABANA_VISIBLE_MODULES": "1"}, 1),
        (("N/A",), {"HABANA_VISIBLE_MODULES": "0"}, "N/A"),
    ],
)
def test_the_assigned_card_is_opened(tmp_path, modules, variables, opened):
    with gaudi_machine(tmp_path, modules=modules) as card:
        os.environ.update(variables)
        open_device()
        assert card.module_id == opened


def test_a_free_card_is_preferred(tmp_path):
    with gaudi_machine(tmp_path) as card, held_by_another(tmp_path, 0):
        open_device()
        assert card.module_id == 1


@pytest.mark.parametrize(
    ("modules", "visible", "message"),
    [
        ((), "0", "finds no Gaudi card: install"),
        ((0, 1), "", "was given no card.*HPU: 1"),
        ((0, 1), "7", "no Gaudi module '7' here, only 0, 1"),
        ((0, 1), "1", "module 1 is busy: end the process"),
    ],
)
def test_a_card_that_cannot_be_had_is_explained(tmp_path, modules, visible, message):
    (tmp_path / "card1").touch()
    with gaudi_machine(tmp_path, modules=modules), held_by_another(tmp_path, 1):
        os.environ["HABANA_VISIBLE_MODULES"] = visible
        with pytest.raises(DeviceError, match=message):
            open_device()


def test_no_bridge_is_an_error_and_no_move_to_the_cpu():
    name, found = find_device("hpu")
    assert name == "hpu"
    with pytest.raises(DeviceError, match="habana-torch-plugin, is not installed: run in Intel"):
        found.prepare()


def test_another_torch_is_refused_before_it_loads(tmp_path):
    message = r"built for torch 2\.5, but torch is .*: put back"
    with pytest.raises(DeviceError, match=message), gaudi_machine(tmp_path, torch_version="2.5.1"):
        pass


def test_lazy_mode_is_refused(card):
    os.environ["PT_HPU_LAZY_MODE"] = "1"
    for start in (plugin.prepare, open_device):
        with pytest.raises(DeviceError, match="set PT_HPU_LAZY_MODE=0"):
            start()


def test_the_recipe_cache_is_keyed_by_what_makes_it_stale(tmp_path):
    def recipe_cache(machine=None, **changes):
        with gaudi_machine(tmp_path, **machine or {}) as card:
            open_device(**changes)
            return tuple(card.recipe_cache)

    folder, is_wiped, _ = first = recipe_cache()
    assert folder.startswith(str(tmp_path / "cache"))
    assert is_wiped == "false"
    assert recipe_cache({"modules": (5,)}) == first
    others = [
        recipe_cache({"name": "GAUDI3"}),
        recipe_cache({"driver": "1.25.0"}),
        recipe_cache(fingerprint="another model"),
        recipe_cache(dtype=torch.float32),
        recipe_cache(cache_dtype=torch.float8_e4m3fn),
        recipe_cache(num_ranks=2),
    ]
    assert len({first, *others}) == 1 + len(others)


@pytest.mark.parametrize(
    ("given", "used"), [("/my,true,5", ["/my", "true", "5"]), ("", ["", "false"])]
)
def test_the_users_own_recipe_cache_is_kept(card, given, used):
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = given
    open_device()
    assert card.recipe_cache == used


@pytest.mark.parametrize(("name", "fault"), [("a,b", "has a comma"), ("file", "cannot be written")])
def test_an_unusable_cache_folder_is_named(card, tmp_path, name, fault):
    (tmp_path / "file").touch()
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / name)
    with pytest.raises(DeviceError, match=f"{fault}.*XDG_CACHE_HOME"):
        open_device()


def test_doctor_lists_cards_versions_and_the_cache(tmp_path):
    (tmp_path / "card1").touch()
    with held_by_another(tmp_path, 1):
        result = run_doctor(tmp_path)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert "module 0 HL-225, driver 1.24.1-ab12cd3, free" in lines
    assert "module 1 HL-225, driver 1.24.1-ab12cd3, busy" in lines
    assert f"recipe cache {tmp_path}/cache/gaudi-serve/recipes, 0 MiB" in lines
    assert f"torch {version('torch')}" in lines


def test_doctor_names_versions_that_do_not_match(tmp_path):
    result = run_doctor(tmp_path, "--self-test", torch_version="2.5.1", driver="1.9.0")
    assert (result.returncode, result.stderr) == (1, "")
    assert "is built for torch 2.5" in result.stdout
    assert "driver 1.9.0-ab12cd3, free; not the bridge's release" in result.stdout


def test_doctor_without_gaudi_says_what_is_missing():
    result = CliRunner().invoke(app, ["doctor", "--device", "hpu"])
    assert result.exit_code == 1
    assert "is not installed" in result.output
    assert "finds no Gaudi card" in result.output
