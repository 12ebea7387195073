"""The CUDA device as a whole. Without a GPU, a few of these run on a pretended one."""

from types import SimpleNamespace

import pytest
import torch

from gaudi_serve.config import EngineSettings
from gaudi_serve.doctor import self_test
from gaudi_serve.doctor.traffic import run_traffic
from gaudi_serve.executor.executor import Executor
from gaudi_serve.executor.runner import Runner
from gaudi_serve.kernels.cuda import plugin
from gaudi_serve.kernels.cuda.device import graph_sizes
from gaudi_serve.kernels.cuda.gpu import open_gpu
from gaudi_serve.kernels.registry import DeviceError, find_device
from tests.support.checkpoints import save_checkpoint
from tests.support.device_check import check_case
from tests.support.model_cases import CASES
from tests.support.rig import options_for

HAS_GPU = torch.cuda.is_available()


@pytest.mark.parametrize("name", CASES if HAS_GPU else ["gemma2"])
def test_replayed_graphs_equal_transformers(cuda, name, tmp_path):
    check_case(CASES[name](tmp_path), cuda)


@pytest.mark.parametrize("buckets", [{}, {"max_graphs": 6}], ids=str)
def test_nothing_is_captured_after_warm_up(cuda, buckets, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "sampler_widths", (1, 4))
    model = save_checkpoint(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    limits = {"max_model_len": 24, "max_num_seqs": 3, "max_num_batched_tokens": 12}
    settings = EngineSettings.parse({"model": str(model), "dtype": "float32", **limits, **buckets})
    runner = Runner(settings, cuda, 0, None, lambda _: None)
    tally = run_traffic(Executor(runner), 200 if HAS_GPU else 6)
    assert runner.device.counters().num_compiles > 0
    assert (tally.num_compiles, tally.failures) == (0, [])


@pytest.mark.parametrize("most", [1, 3, 16, 100, 2048, 5000])
def test_padding_is_small(most):
    sizes = graph_sizes(most)
    assert max(sizes) == most
    for count in range(1, most + 1):
        assert min(size for size in sizes if size >= count) - count <= max(15, count / 8)


def test_auto_finds_the_gpus_that_are_visible(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'H100, 580.65, 0 MiB'\necho 'H100, 580.65, 0 MiB'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for visible, count in (("0,1,2", 2), ("1", 1), ("", 0), ("-1", 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert plugin.count() == count
        assert find_device("auto")[0] == ("cuda" if count else "cpu")


@pytest.mark.parametrize(
    ("major", "cache_dtype", "cause"),
    [(7, torch.bfloat16, "7.5, and the cuda device"), (8, torch.float8_e4m3fn, "fp8 needs 8.9")],
)
def test_an_old_gpu_is_refused(major, cache_dtype, cause, monkeypatch):
    gpu = SimpleNamespace(name="A GPU", major=major, minor=5)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    with pytest.raises(DeviceError, match=cause):
        open_gpu(options_for(torch.bfloat16, cache_dtype=cache_dtype))


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_no_gpu_is_an_error():
    with pytest.raises(DeviceError, match=r"without CUDA|can open no GPU"):
        plugin.load()


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_self_test_passes_on_a_gpu(dtype):
    assert [f for f in self_test.self_test(plugin.load(), dtype) if f.problem] == []
