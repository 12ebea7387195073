import pytest
import torch

from gaudi_serve.kernels.cuda.device import CudaDevice
from tests.support.pretended_gpu import pretend


@pytest.fixture
def cuda(monkeypatch):
    """The device's class, on a GPU if there is one."""
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        pretend(monkeypatch)
    return CudaDevice


@pytest.fixture(params=[torch.float32, torch.bfloat16][: 1 + torch.cuda.is_available()], ids=str)
def dtype(request):
    """Triton's interpreter cannot multiply bfloat16."""
    return request.param
