import torch

from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.device import PortableDevice
from gaudi_serve.kernels.portable.kernels import PortableKernels


class TinyBackend(Backend):
    def rms_norm(self, x, weight, eps):
        wide = x.float()
        return (wide * weight / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


class TinyDevice(PortableDevice):
    default_block_size = 7

    def open_kernels(self):
        return PortableKernels(TinyBackend(self.options, torch.device("cpu")))
