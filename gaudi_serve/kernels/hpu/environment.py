"""What must hold before the bridge loads: its variables, its version and its recipe cache."""

import hashlib
import os
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path

from platformdirs import user_cache_path

from gaudi_serve.kernels.hpu.cards import NO_CARD, Card, list_cards
from gaudi_serve.kernels.registry import DeviceError, Finding

BRIDGE = "habana-torch-plugin"
RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
MAX_RECIPE_CACHE_MB = 8192
LAZY_MODE_REFUSAL = "Gaudi's lazy mode has no torch.compile: set PT_HPU_LAZY_MODE=0"

_DEFAULTS = {
    "PT_HPU_LAZY_MODE": "0",
    "PT_HPU_WEIGHT_SHARING": "0",
    "PT_HPU_AUTOLOAD": "0",  # or `import torch` would load the bridge before a card is chosen
    "RUNTIME_SCALE_PATCHING": "1",  # layers whose FP8 scales differ share one recipe
    "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1",
}


def prepare() -> None:
    for finding in (_examine_bridge(), _examine_mode()):
        if finding.problem:
            raise DeviceError(finding.problem)
    if "habana_frameworks.torch" not in sys.modules:  # which has read them, and is checked later
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)


def use_recipe_cache(card: Card, model_key: str) -> None:
    """Keep compiled graphs on disk, in a folder for each case that would make them stale."""
    if RECIPE_CACHE in os.environ:
        os.environ[RECIPE_CACHE] = os.environ[RECIPE_CACHE] or ",false"  # the bridge's form of none
        return
    software = [version(package) for package in (BRIDGE, "torch", "gaudi-serve")]
    digest = hashlib.sha256(repr([software, card.model, card.driver, model_key]).encode())
    folder = _recipe_root() / digest.hexdigest()[:16]
    if problem := _cache_problem(folder):
        raise DeviceError(problem)
    os.environ[RECIPE_CACHE] = f"{folder},false,{MAX_RECIPE_CACHE_MB}"


def examine() -> list[Finding]:
    cards = list(map(_examine_card, list_cards())) or [Finding("cards", "none", NO_CARD)]
    return [_examine_bridge(), _examine_mode(), *cards, _examine_cache()]


def _examine_card(card: Card) -> Finding:
    state = f"{card.model}, driver {card.driver}, {'busy' if card.is_busy else 'free'}"
    with suppress(PackageNotFoundError):
        if _release(card.driver) != _release(version(BRIDGE)):
            state += "; not the bridge's release, so see Intel's support matrix"
    return Finding(f"module {card.module_id}", state)


def _examine_bridge() -> Finding:
    try:
        bridge = distribution(BRIDGE)
    except PackageNotFoundError:
        cure = "run in Intel's PyTorch image for Gaudi, or use Intel's installer; pip has none"
        return Finding("bridge", "none", f"Gaudi's bridge, {BRIDGE}, is not installed: {cure}")
    required = Path(str(bridge.locate_file("habana_frameworks/torch/required_version.txt")))
    if not required.is_file():
        return Finding("bridge", bridge.version)
    built_for, installed = _release(required.read_text()), version("torch")
    problem = (
        f"Gaudi's bridge {bridge.version} is built for torch {built_for}, but torch is "
        f"{installed}: put back the torch that came with Intel's image"
    )
    is_match = built_for == _release(installed)
    return Finding("bridge", f"{bridge.version}, torch {built_for}", None if is_match else problem)


def _examine_mode() -> Finding:
    if os.environ.get("PT_HPU_LAZY_MODE", "0") == "0":
        return Finding("mode", "eager, with torch.compile")
    return Finding("mode", "lazy", LAZY_MODE_REFUSAL)


def _examine_cache() -> Finding:
    if RECIPE_CACHE in os.environ:
        folder = os.environ[RECIPE_CACHE].partition(",")[0]
        return Finding("recipe cache", f"{folder or 'off'}, from {RECIPE_CACHE}")
    root = _recipe_root()
    num_bytes = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
    return Finding("recipe cache", f"{root}, {num_bytes / 2**20:,.0f} MiB", _cache_problem(root))


def _cache_problem(folder: Path) -> str | None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if "," in str(folder):
        fault = "has a comma in its path, which the bridge cannot read"
    elif not (existing.is_dir() and os.access(existing, os.W_OK)):
        fault = "cannot be written"
    else:
        return None
    return (
        f"the recipe cache {folder} {fault}: "
        f"point XDG_CACHE_HOME at a local disk, or set {RECIPE_CACHE} empty to do without"
    )


def _recipe_root() -> Path:
    return user_cache_path("gaudi-serve").absolute() / "recipes"


def _release(full_version: str) -> str:
    return ".".join(full_version.strip().split(".")[:2])
