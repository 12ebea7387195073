"""The card: who holds it, which tensors are on it, and when the host waits for it.

A tensor "on the card" is a CPU tensor whose storage carries a mark. Only a copy to "hpu" and a
compiled graph make one, so a graph can tell an input from the host or from an eager op.
"""

import fcntl
import os
import time
import weakref
from contextlib import ExitStack
from unittest.mock import patch

import torch

import habana_frameworks
from habana_frameworks import require

FP8 = torch.float8_e4m3fn
REQUIRED_BEFORE_TORCH = {"PT_HPU_LAZY_MODE": "0", "PT_HPU_WEIGHT_SHARING": "0"}
DTYPES = {torch.float32, torch.bfloat16, FP8, torch.int8, torch.int32, torch.int64, torch.bool}

_to, _zeros = torch.Tensor.to, torch.zeros


def is_on_card(tensor):
    return type(tensor) is torch.Tensor and hasattr(tensor.untyped_storage(), "is_on_card")


def _names(device_type, *values):
    return any(isinstance(v, str | torch.device) and str(v).startswith(device_type) for v in values)


class Card:
    def __init__(self):
        self.is_open = False
        self.is_warm = False  # a test sets it, to forbid compiles
        self.is_in_graph = False
        self.num_compiles = self.num_cpu_fallbacks = self.num_waits = 0
        self.used_bytes = self.peak_bytes = self.workspace_bytes = 0
        self._copies_to_host = []
        self._held = ExitStack()

    def open(self, folder, modules, name, memory_bytes):
        early = habana_frameworks.settings_when_torch_loaded or {}
        for variable, value in REQUIRED_BEFORE_TORCH.items():
            require(early.get(variable) == value, f"{variable} must be set before torch loads")
        self.recipe_cache = os.environ.get("PT_HPU_RECIPE_CACHE_CONFIG", "").split(",")
        require(len(self.recipe_cache) <= 3, "the recipe cache takes a folder, a flag and a size")
        wanted = os.environ.get("HLS_MODULE_ID")
        require(wanted is None or wanted.isdigit(), "HLS_MODULE_ID is a number")
        free = (m for m in modules if wanted in (None, str(m)) and self._lock(folder / f"card{m}"))
        self.module_id = next(free, None)
        if self.module_id is None:
            raise RuntimeError("synStatus 8 [Device not found] Device acquire failed.")
        self.name, self.memory_bytes = name, memory_bytes
        self.max_fp8 = 448 if name == "GAUDI3" else 240
        self._patch_torch()
        self.is_open = True

    def close(self):
        self._held.close()
        self.__init__()

    def synchronize(self):
        self.num_waits += 1
        while self._copies_to_host:
            destination, source = self._copies_to_host.pop()
            with torch.inference_mode():
                destination.copy_(source)

    def adopt(self, tensor):
        storage = tensor.untyped_storage()
        if not is_on_card(tensor):
            storage.is_on_card = True
            weakref.finalize(storage, self._free, self._held, storage.nbytes()).atexit = False
            self._allocate(storage.nbytes())
        return tensor

    def grow_workspace(self, num_bytes):
        """Graphs share one buffer for their intermediate values."""
        self._allocate(max(0, num_bytes - self.workspace_bytes))
        self.workspace_bytes = max(num_bytes, self.workspace_bytes)

    def _allocate(self, num_bytes):
        self.used_bytes += num_bytes
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        require(self.used_bytes <= self.memory_bytes, "the card is out of memory")

    def _free(self, session, num_bytes):
        if session is self._held:
            self.used_bytes -= num_bytes

    def _lock(self, path):
        file = self._held.enter_context(path.open())
        for _ in range(5):  # hl-smi takes the lock for an instant
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                time.sleep(0.05)
        return False

    def _upload(self, tensor):
        require(tensor.dtype in DTYPES, f"the card has no {tensor.dtype}")
        if tensor.dtype == FP8:
            largest = _to(tensor, torch.float32).abs().max()
            require(largest <= self.max_fp8, f"{largest} is not finite in {self.name}'s FP8")
        return self.adopt(tensor.clone())

    def _download(self, tensor, non_blocking=False):
        require(not self.is_in_graph, "it reads back to the host inside a graph")
        copy = torch.full_like(tensor, 111)  # junk, until the host has waited
        self._copies_to_host.append((copy, tensor.clone()))
        if not non_blocking:
            self.synchronize()
        return copy

    def _patch_torch(self):
        def to(tensor, *args, **kwargs):
            if _names("hpu", *args, kwargs.get("device")):
                require(len(args) == 1, "convert on the host: on the card it is an eager op")
                return tensor if is_on_card(tensor) else self._upload(tensor)
            if _names("cpu", *args, kwargs.get("device")) and is_on_card(tensor):
                return self._download(tensor, kwargs.get("non_blocking", False))
            return _to(tensor, *args, **kwargs)

        def zeros(*args, device=None, **kwargs):
            if _names("hpu", device):
                return self.adopt(_zeros(*args, **kwargs))
            return _zeros(*args, device=device, **kwargs)

        def waiting(read):
            return lambda t, *a, **k: read(self._download(t) if is_on_card(t) else t, *a, **k)

        def numpy(tensor, *, force=False, read=torch.Tensor.numpy):
            require(not is_on_card(tensor), "NumPy cannot read a tensor on the card")
            return read(tensor, force=force)

        reads = ("cpu", "item", "tolist", "__bool__", "__int__", "__float__")
        methods = {name: waiting(getattr(torch.Tensor, name)) for name in reads}
        for name, method in (methods | {"to": to, "numpy": numpy}).items():
            self._held.enter_context(patch.object(torch.Tensor, name, method))
        self._held.enter_context(patch.object(torch, "zeros", zeros))


card = Card()
