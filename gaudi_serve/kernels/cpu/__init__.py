"""The `cpu` device: Numba kernels, recorded once and replayed. docs/cpu.md has the map."""

import os
from typing import TYPE_CHECKING

from gaudi_serve.kernels.registry import DevicePlugin

if TYPE_CHECKING:
    from gaudi_serve.kernels.interface import Device


def _load() -> "type[Device]":
    from gaudi_serve.kernels.cpu.device import CpuDevice

    return CpuDevice


def _prepare() -> None:
    # Otherwise torch's idle threads spin on the cores that the kernels need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


plugin = DevicePlugin(_load, rank=90, prepare=_prepare)
