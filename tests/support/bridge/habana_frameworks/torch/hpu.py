import json
import os
from pathlib import Path
from types import SimpleNamespace

from habana_frameworks.torch._card import card


def _machine():
    return json.loads(Path(os.environ["GAUDI_DOUBLE"], "machine.json").read_text())


def init():
    if not card.is_open:
        card.open(Path(os.environ["GAUDI_DOUBLE"]), **_machine())


def is_initialized():
    return card.is_open


def device_count():
    return len(_machine()["modules"])


def is_available():
    return device_count() > 0


def get_device_name(device=None):
    init()
    return card.name


def synchronize():
    init()
    card.synchronize()


def memory_stats(device=None):
    init()
    return {"Limit": card.memory_bytes, "InUse": card.used_bytes, "MaxInUse": card.peak_bytes}


def reset_peak_memory_stats(device=None):
    init()
    card.peak_bytes = card.used_bytes


def _metric_global(name):
    totals = {"graph_compilation": card.num_compiles, "cpu_fallback": card.num_cpu_fallbacks}
    return SimpleNamespace(stats=lambda: [("TotalNumber", totals[name])])


metrics = SimpleNamespace(metric_global=_metric_global)
