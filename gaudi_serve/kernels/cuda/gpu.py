"""Opens a GPU, or says why it cannot."""

import torch

from gaudi_serve.kernels.interface import DeviceOptions
from gaudi_serve.kernels.registry import DeviceError


def require_cuda() -> None:
    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"torch {torch.__version__} was built without CUDA: "
            "install a build that has it, or choose the device cpu"
        )
    if not torch.cuda.is_available():
        raise DeviceError(
            "torch can open no GPU: see `gaudi-serve doctor`, CUDA_VISIBLE_DEVICES, and that a "
            "worker's ray_actor_options keep `num_gpus: 1`"
        )


def open_gpu(options: DeviceOptions) -> torch.device:
    """Under Ray a process sees only the GPU that it was given."""
    device = torch.device("cuda", options.rank % torch.cuda.device_count())
    gpu = torch.cuda.get_device_properties(device)
    has = f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}"
    if gpu.major < 8:
        raise DeviceError(f"{has}, and the cuda device needs 8.0: choose the device cpu")
    if options.cache_dtype == torch.float8_e4m3fn and (gpu.major, gpu.minor) < (8, 9):
        raise DeviceError(f"{has}, and kv_cache_dtype fp8 needs 8.9: leave it at auto")
    torch.cuda.set_device(device)
    return device
