"""The few primitives in which one torch device differs from another."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.interface import AttentionSpec, DeviceOptions, Function


class Backend:
    """Plain torch. An accelerator overrides what it has a faster way to do."""

    max_fp8 = torch.finfo(torch.float8_e4m3fn).max

    def __init__(self, options: DeviceOptions, device: torch.device) -> None:
        self.options = options
        self.device = device

    def compile(self, function: Function) -> Function:
        return function

    def synchronize(self) -> None:
        """Wait for all the work that has been started."""

    def all_reduce(self, x: Tensor) -> Tensor:
        torch.distributed.all_reduce(x)
        return x

    def place(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Move a weight to the device, by default in the model's precision."""
        return weight.detach().to(dtype or self.options.dtype).contiguous().to(self.device)

    def upload(self, values: NDArray) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # NumPy's zeros take up memory only as they are written.
        raw = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(raw).view(dtype)

    def write_rows(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        if table.dtype.itemsize == 1:  # torch has no index_copy_ for 8-bit floats
            table, rows = table.view(torch.uint8), rows.view(torch.uint8)
        table.index_copy_(0, indices.long(), rows)

    def to_fp8(self, x: Tensor) -> Tensor:
        return x.clamp(-self.max_fp8, self.max_fp8).to(torch.float8_e4m3fn)

    def from_fp8(self, x: Tensor) -> Tensor:
        return x.to(self.options.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The weight is float32."""
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x is [tokens, heads, 2 * pairs]; cos and sin are float32 [tokens, 1, pairs]."""
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, spec: AttentionSpec
    ) -> Tensor:
        """q, k and v are [1, heads, tokens, features]; visible is [queries, keys]."""
        return F.scaled_dot_product_attention(q, k, v, visible, scale=spec.scale, enable_gqa=True)
