"""The CUDA device. Without a GPU, a recorder on the CPU stands in for CUDA graphs."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gaudi_serve.doctor import self_test
from gaudi_serve.kernels.cuda import device, plugin
from gaudi_serve.kernels.registry import DeviceError, find_device
from tests.support.device_check import check_case
from tests.support.model_cases import CASES


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays ops on the memory that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{op} waits for the GPU"
        self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def capture(recording, pool=None, stream=None, capture_error_mode="global"):
    with recording:
        yield


@pytest.fixture
def pretended_gpu(monkeypatch):
    monkeypatch.setattr(device, "open_gpu", lambda rank: torch.device("cpu"))
    for name, value in {
        "CUDAGraph": Recording,
        "graph": capture,
        "graph_pool_handle": object,
        "synchronize": lambda _: None,
        "mem_get_info": lambda _: (2**30, 2**31),
        "memory_reserved": lambda _: 2**20,
        "max_memory_reserved": lambda _: 2**21,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return plugin.load()


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe", "gpt2", "adapter_on_int8"])
def test_replayed_graphs_equal_transformers(pretended_gpu, name, tmp_path):
    check_case(CASES[name](tmp_path), pretended_gpu)


def test_warm_up_captures_every_bucket_for_the_real_cache(pretended_gpu, monkeypatch):
    monkeypatch.setattr(self_test, "NUM_STEPS", 20)
    findings = {finding.name: finding for finding in self_test.self_test(pretended_gpu, "float32")}
    assert [finding for finding in findings.values() if finding.problem] == []
    assert int(findings["warm-up"].value.split()[-2]) > self_test.NUM_GRAPHS


def test_auto_finds_the_gpus_that_are_visible(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'H100, 580.65, 0 MiB'\necho 'H100, 580.65, 0 MiB'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for visible, count in (("0,1,2", 2), ("1", 1), ("", 0), ("-1", 0)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert plugin.count() == count
        assert find_device("auto")[0] == ("cuda" if count else "cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_no_gpu_is_an_error():
    with pytest.raises(DeviceError, match=r"without CUDA|can open no GPU"):
        device.open_gpu(rank=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_self_test_passes_on_a_gpu(dtype):
    assert [f for f in self_test.self_test(plugin.load(), dtype) if f.problem] == []
