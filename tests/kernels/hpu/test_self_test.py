"""`gaudi-serve doctor --self-test`."""

import os
import subprocess
import sys

import torch

from gaudi_serve.doctor import self_test
from gaudi_serve.kernels.portable import logits
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.device import PortableDevice
from gaudi_serve.kernels.portable.kernels import PortableKernels
from tests.support.gaudi import gaudi_environment


def test_it_passes_under_the_double(tmp_path):
    command = [sys.executable, "-m", "gaudi_serve", "doctor", "--self-test"]
    environment = os.environ | gaudi_environment(tmp_path)
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0, result.stdout + result.stderr
    assert {"Device hpu", "compiles after warm-up 0", "CPU fallbacks 0"} <= set(lines)


class FaultyBackend(Backend):
    def rotate(self, x, cos, sin):
        return super().rotate(x, cos, -sin if len(x) <= 16 else sin)  # only in small buckets

    def to_fp8(self, x):
        raise RuntimeError("no such op")

    def compile(self, function):
        return (lambda x, *_: x) if function is logits.truncate else function


class FaultyDevice(PortableDevice):
    def open_kernels(self):
        return PortableKernels(FaultyBackend(self.options, torch.device("cpu")))


def test_it_names_the_kernels_that_are_wrong(monkeypatch):
    monkeypatch.setattr(self_test, "NUM_STEPS", 5)
    findings = self_test.self_test(FaultyDevice, "bfloat16")
    problems = {name: problem for name, _, problem in findings if problem}
    assert problems.pop("attention, norms, FP8 cache") == "RuntimeError: no such op"
    assert set(problems) == {
        "attention, overflow",
        "attention, window, cap",
        "sampler",
        "8 buckets",
    }
