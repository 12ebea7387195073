"""A machine with Gaudi cards, played by the strict double of the bridge in tests/support/bridge."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

BRIDGE = Path(__file__).with_name("bridge")
RELEASE = "1.24.1"

# A card is a file, and it is busy while a process holds its lock.
HL_SMI = """#!/bin/sh
[ "$*" = "-Q module_id,name,driver_version,memory.used -f csv,noheader" ] || exit 2
for module in {modules}; do
    flock --shared --nonblock "{folder}/card$module" true && used=768 || used=98304
    echo "$module, {model}, {driver}-ab12cd3, $used MiB"
done
"""

_modules = {}  # the double registers ops with torch, so a process can import it only once


def gaudi_environment(
    folder, modules=(0, 1), name="GAUDI2", memory_bytes=2**31, driver=RELEASE, torch_version=None
):
    """The variables under which a new process finds these cards, hl-smi and the bridge."""
    folder = Path(folder)
    metadata = f"habana_torch_plugin-{RELEASE}.dist-info"
    model = {"GAUDI2": "HL-225", "GAUDI3": "HL-325L"}[name]
    machine = {"modules": modules, "name": name, "memory_bytes": memory_bytes}
    files = {
        "machine.json": json.dumps(machine),
        "habana_frameworks/torch/required_version.txt": torch_version or version("torch"),
        f"{metadata}/METADATA": f"Name: habana-torch-plugin\nVersion: {RELEASE}\n",
        f"{metadata}/entry_points.txt": "[torch.backends]\nhpu = habana_frameworks:autoload\n",
        "bin/hl-smi": HL_SMI.format(
            modules=" ".join(map(str, modules)), folder=folder, model=model, driver=driver
        ),
        **{f"card{module}": "" for module in modules},
    }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    (folder / "bin/hl-smi").chmod(0o755)
    return {
        "GAUDI_DOUBLE": str(folder),
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{BRIDGE}{os.pathsep}{folder}",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",  # a second thread would only spin, on a busy machine
        "HF_HOME": _hub_home(),
    }


def is_card_busy(folder, module):
    return subprocess.run(["flock", "-sn", Path(folder, f"card{module}"), "true"]).returncode != 0


def _hub_home():
    """Where it is without the XDG_CACHE_HOME above."""
    caches = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
    return os.environ.get("HF_HOME", str(Path(caches, "huggingface")))


@contextmanager
def gaudi_machine(folder, **machine):
    """Make this process one on such a machine, for a while. Yields the double's card.

    torch is loaded already, so only a new process can check the order of imports.
    """
    import torch

    from gaudi_serve.kernels.hpu import plugin

    with (
        patch.dict(os.environ, gaudi_environment(folder, **machine)),
        patch.object(sys, "path", [str(BRIDGE), str(folder), *sys.path]),
    ):
        num_threads = torch.get_num_threads()
        torch.set_num_threads(1)
        plugin.prepare()
        sys.modules.update(_modules)
        import habana_frameworks
        from habana_frameworks.torch._card import card

        habana_frameworks.settings_when_torch_loaded = dict(os.environ)
        try:
            yield card
        finally:
            card.close()
            torch.set_num_threads(num_threads)
            torch.compiler.reset()
            for name in [name for name in sys.modules if name.startswith("habana_frameworks")]:
                _modules[name] = sys.modules.pop(name)
