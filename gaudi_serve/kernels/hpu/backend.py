"""The portable primitives as the bridge's fused ops. docs/gaudi.md gives the source of each."""

from typing import cast

import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpex.kernels import (
    FusedSDPA,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor
from torch.distributed import _functional_collectives as collectives

from gaudi_serve.kernels.interface import AttentionSpec, DeviceOptions, Function
from gaudi_serve.kernels.portable.backend import Backend

FP8 = torch.float8_e4m3fn
GAUDI2_MAX_FP8 = 240.0  # it keeps the largest exponent for infinity and NaN


class HpuBackend(Backend):
    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options, torch.device("hpu"))
        if not hpu.get_device_name().startswith("GAUDI3"):
            self.max_fp8 = GAUDI2_MAX_FP8

    def compile(self, function: Function) -> Function:
        return cast(Function, torch.compile(function, backend="hpu_backend", dynamic=False))

    def synchronize(self) -> None:
        hpu.synchronize()

    def all_reduce(self, x: Tensor) -> Tensor:
        # The bridge keeps torch.distributed's own collectives out of graphs.
        group = torch.distributed.group.WORLD
        assert group is not None
        return collectives.all_reduce(x, "sum", group)

    def write_rows(self, table: Tensor, indices: Tensor, rows: Tensor) -> None:
        table.index_copy_(0, indices.long(), rows)

    def to_fp8(self, x: Tensor) -> Tensor:
        clamped = x.clamp(-self.max_fp8, self.max_fp8)
        return torch.ops.hpu.cast_to_fp8_v2(clamped, 1.0, False, False, FP8)[0]

    def from_fp8(self, x: Tensor) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(x, 1.0, self.options.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        three_axes = x if x.ndim == 3 else x[None]
        return FusedRMSNorm.apply(three_axes, weight.to(x.dtype), eps).view(x.shape)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
        rotated = apply_rotary_pos_emb(x, cos, sin, None, 0, RotaryPosEmbeddingMode.BLOCKWISE)
        return rotated.to(x.dtype)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, spec: AttentionSpec
    ) -> Tensor:
        bias = torch.where(visible, 0.0, -torch.inf).to(q.dtype)[None, None]
        softmax = "None" if q.dtype == torch.float32 else "fp32" if spec.large_scores else "fast"
        dropout, is_causal, recompute = 0.0, False, True
        return FusedSDPA.apply(
            q, k, v, bias, dropout, is_causal, spec.scale, softmax, recompute, None, "right"
        )
