from functools import cache

import pytest
import torch

from gaudi_serve.kernels.cpu import amx, operations, tiles
from gaudi_serve.kernels.cpu.native import target, threads
from tests.support import amx_emulation

compile_emulated = cache(amx_emulation.compile_uncached)


def emulate_amx(monkeypatch):
    real = tiles.compiled
    monkeypatch.setattr(
        tiles,
        "compiled",
        lambda f, *types: (compile_emulated if f is amx.sweep else real)(f, *types),
    )
    for instruction in amx_emulation.INSTRUCTIONS:
        monkeypatch.setattr(amx, instruction.__name__, instruction)
    monkeypatch.setattr(amx, "amx_works", lambda: True)
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)


@pytest.fixture(params=["float32", "widened bfloat16", "AVX-512 BF16", "AMX"])
def dtype(request, monkeypatch):
    """Runs a test on each tile. AMX is emulated on a CPU that has only AVX-512 BF16."""
    if request.param in ("AVX-512 BF16", "AMX") and not target.HAS_BFLOAT16:
        pytest.skip("this CPU has no AVX-512 BF16")
    if request.param == "widened bfloat16":
        monkeypatch.setattr(operations, "HAS_BFLOAT16", False)
    elif request.param == "AVX-512 BF16":
        monkeypatch.setattr(amx, "amx_works", lambda: False)
    elif request.param == "AMX" and not target.HAS_AMX:
        emulate_amx(monkeypatch)
    yield torch.float32 if request.param == "float32" else torch.bfloat16
    assert amx_emulation.FAULTS[0] == 0


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
