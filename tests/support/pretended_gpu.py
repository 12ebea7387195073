"""Stands in for a GPU: Triton interprets its kernels, and a recorder plays CUDA graphs."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from gaudi_serve.kernels.cuda import device


class Recording(TorchDispatchMode):
    """Like a CUDA graph, it replays launches on the memory that they had, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        launch = partial(op, *args, **kwargs or {})
        result = launch()
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{op} waits for the GPU"
        self.launches.append(partial(_launch_into, result, launch))
        return result

    def replay(self):
        for launch in self.launches:
            launch()


def _launch_into(result, launch):
    for old, new in zip(tree_leaves(result), tree_leaves(launch()), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


def pretend(monkeypatch):
    interpret = np.errstate(all="ignore")(InterpretedFunction.run)
    capture_all, diverted = device.CudaDevice._capture_all, []

    def launch(*args, **kwargs):
        call = partial(interpret, *args, **kwargs)
        return diverted[-1].append(call) if diverted else call()

    @contextmanager
    def diverting(launches):
        diverted.append(launches)
        yield
        diverted.pop()

    @contextmanager
    def capture(recording, pool=None, stream=None, capture_error_mode="global"):
        with recording, diverting(recording.launches):
            yield

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    # The passes that precede a capture compute only padding, and would take minutes.
    monkeypatch.setattr(device.CudaDevice, "_capture_all", diverting([])(capture_all))
    monkeypatch.setattr(device, "open_gpu", lambda options: torch.device("cpu"))
    for name, value in {
        "CUDAGraph": Recording,
        "graph": capture,
        "graph_pool_handle": object,
        "synchronize": lambda _: None,
        "get_device_properties": lambda _: SimpleNamespace(multi_processor_count=2),
        "mem_get_info": lambda _: (2**30, 2**31),
        "memory_reserved": lambda _: 2**20,
        "max_memory_reserved": lambda _: 2**21,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
