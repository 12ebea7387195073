"""The threads, the compile cache, and code for other CPUs."""

import os
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import gaudi_serve
from gaudi_serve.kernels.cpu import amx
from gaudi_serve.kernels.cpu.native import compiler, offers, system, target, threads
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.threads import Program, Stage
from gaudi_serve.kernels.cpu.numbers import BFLOAT16
from gaudi_serve.kernels.cpu.tiles import vector_tile

SIZE = 37
on_x86 = pytest.mark.skipif("avx2" not in target.FEATURES, reason="needs an x86 CPU with AVX2")


@dataclass(frozen=True, eq=False)
class Relay(Struct):
    source: np.ndarray
    target: np.ndarray


def relay(job, task, thread):
    offers.offer(thread.desk)
    value = job.source[(task + SIZE // 2) % SIZE] + 1
    if task % 11 == value % 11:
        system.sleep_microseconds(1)  # to the others, it has lost its core
    if not offers.retract(thread.desk):
        return offers.TAKEN
    job.target[task] += value
    return 0


def run_relay(num_stages):
    """A stage that starts early, or a task that runs twice or never, changes the result."""
    values, none = np.zeros((num_stages + 1, SIZE), np.int64), np.zeros(1, np.int64)
    jobs = [Relay(values[i], values[i + 1]) for i in range(num_stages)]
    Program([Stage(relay, job, n, SIZE) for job in jobs for n in (none + 1, none)]).run()
    return values[-1].tolist()


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "kernels"]


@pytest.mark.parametrize("num_threads", [1, 2, 9, 50])
def test_every_task_runs_once_and_in_its_turn(num_threads, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: num_threads)
    for _ in range(5):
        assert run_relay(50) == [50] * SIZE


@dataclass(frozen=True, eq=False)
class Stall(Struct):
    starts: np.ndarray
    results: np.ndarray
    wakings: np.ndarray


def stall(job, task, thread):
    """Task 0's first thread sleeps until another has its result. Task 1 keeps that other near."""
    if task == 1:
        while system.read(job.starts) == 0:
            system.sleep_microseconds(100)
        system.sleep_microseconds(5_000)
        return 0
    offers.offer(thread.desk)
    attempt = system.add(job.starts, 1) + 1
    if attempt == 1:
        for _ in range(200):
            system.sleep_microseconds(50_000)
            if system.read(job.results):
                break
        system.add(job.wakings, 1)
    if not offers.retract(thread.desk):
        return offers.TAKEN
    system.add(job.results, attempt)
    return 0


def test_a_stalled_task_is_taken_over_and_its_thread_is_awaited_at_the_end(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    job = Stall(*np.zeros((3, 1), np.int64))
    Program([Stage(stall, job, tasks_each=2)]).run()
    assert (job.starts[0], job.results[0], job.wakings[0]) == (2, 2, 1)


def test_helpers_follow_the_cores_and_sleep_when_idle(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    run_relay(3)
    time.sleep(0.2)

    def seconds_used():
        ids = {helper.native_id for helper in helpers()}
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in ids)

    before = seconds_used()
    time.sleep(0.3)
    assert (len(helpers()), seconds_used()) == (3, before)
    monkeypatch.setattr(threads, "usable_cores", lambda: 1)
    run_relay(3)
    for helper in helpers():
        helper.join(60)
    assert not helpers()


def python(*arguments, folder=None, **environment):
    command, env = [sys.executable, *arguments], os.environ | environment
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_cache_is_used_and_never_stale(tmp_path):
    package = tmp_path / "gaudi_serve"
    shutil.copytree(Path(gaudi_serve.__file__).parent / "kernels", package / "kernels")
    (package / "__init__.py").touch()
    callee = package / "kernels/cpu/callee.py"
    callee.write_text("from .native.compiler import inline\n@inline\ndef value(): return 1\n")
    (package / "kernels/cpu/caller.py").write_text(
        "from .callee import value\nfrom .native.compiler import compiled\n"
        "def kernel(): return value()\n"
        "print(compiled(kernel).ctypes(), compiled(kernel).cache_hits)\n"
    )

    def start():
        cache = str(tmp_path / "cache")
        return python(
            "-Bm", "gaudi_serve.kernels.cpu.caller", folder=tmp_path, NUMBA_CACHE_DIR=cache
        )

    assert [start(), start()] == ["1 0\n", "1 1\n"]
    callee.write_text(callee.read_text().replace("return 1", "return 2"))
    assert start() == "2 0\n"
    assert not list(package.rglob("*.nb?"))  # the package's folder may be read-only


def test_another_cpu_gets_another_cache(monkeypatch, tmp_path):
    usual = compiler.cache_folder()
    monkeypatch.setattr(compiler, "FEATURES", {"another"})
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert compiler.cache_folder.__wrapped__().name != usual.name


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch, caplog):
    monkeypatch.setenv("NUMBA_CACHE_DIR", os.devnull)
    monkeypatch.setattr(compiler, "cache_folder", compiler.cache_folder.__wrapped__)
    assert compiler.compiled(lambda: 7).ctypes() == 7
    assert "set NUMBA_CACHE_DIR" in caplog.text


def test_the_plugin_imports_neither_torch_nor_numba():
    code = "import sys, gaudi_serve.kernels.cpu; print({'torch', 'numba'} & set(sys.modules))"
    assert python("-c", code) == "set()\n"


@on_x86
def test_avx2():
    """Vectors, panels and tiles have other sizes there."""
    tests = "widened and (linear or loses or gelu or odd or window or residual or filters)"
    features = "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"
    arguments = ("-m", "pytest", "-q", str(Path(__file__).parent), "-k", tests)
    assert "passed" in python(*arguments, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)


@on_x86
def test_the_amx_tile_compiles_for_a_xeon():
    code = """if True:
        import numba
        from gaudi_serve.kernels.cpu import amx, tiles
        def show(function, *arguments):
            compiled = numba.cfunc(numba.int64(*arguments), error_model="numpy")(function)
            print(compiled._library.get_asm_str())
            return compiled
        tiles.compiled = show
        amx.amx_tile(amx.BFLOAT16)
    """
    features = "+avx512f,+avx512bw,+avx512vl,+avx512bf16,+amx-tile,+amx-bf16"
    assembly = python("-c", code, NUMBA_CPU_NAME="sapphirerapids", NUMBA_CPU_FEATURES=features)
    for instruction in ("ldtilecfg", "tilezero", "tileloadd", "tilestored"):
        assert instruction in assembly
    assert "tdpbf16ps\t%tmm7, %tmm5, %tmm3" in assembly


@pytest.mark.parametrize("dtype", ["AMX"], indirect=True)
def test_the_self_test_passes_the_amx_tile_and_fails_a_wrong_one(dtype):
    assert amx.amx_works()
    assert amx.agrees_with_vector_tile(amx.amx_tile(BFLOAT16))
    assert not amx.agrees_with_vector_tile(vector_tile(BFLOAT16, np.int8))
