"""NVIDIA GPUs: the portable kernels under a CUDA graph for each bucket."""

import os
import subprocess
from typing import TYPE_CHECKING

from gaudi_serve.kernels.registry import DevicePlugin, Finding

if TYPE_CHECKING:
    from gaudi_serve.kernels.interface import Device

NO_GPU = "nvidia-smi finds no GPU: install NVIDIA's driver, and start a container with `--gpus all`"

_QUERY = ["nvidia-smi", "--query-gpu=name,driver_version,memory.used", "--format=csv,noheader"]


def _load() -> "type[Device]":
    from gaudi_serve.kernels.cuda.device import CudaDevice

    return CudaDevice


def _list_gpus() -> list[str]:
    try:
        result = subprocess.run(_QUERY, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return result.stdout.splitlines()


def _count() -> int:
    num_gpus, visible = len(_list_gpus()), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return num_gpus
    return min(num_gpus, sum(name not in ("", "-1") for name in visible.split(",")))


def _examine() -> list[Finding]:
    gpus = [Finding(f"GPU {index}", f"{gpu} used") for index, gpu in enumerate(_list_gpus())]
    return gpus or [Finding("GPUs", "none", NO_GPU)]


plugin = DevicePlugin(_load, count=_count, rank=1, ray_resource="GPU", examine=_examine)
