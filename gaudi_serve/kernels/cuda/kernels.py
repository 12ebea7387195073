"""The portable kernels, with Triton's for all that lies between two matrix products."""

from dataclasses import replace

from torch import Tensor

from gaudi_serve.kernels.cuda.attention import TiledAttention
from gaudi_serve.kernels.cuda.rowwise import Gated, Norm, Sum
from gaudi_serve.kernels.interface import (
    Activations,
    AttentionSpec,
    LinearWeights,
    NormWeights,
    Operation,
)
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.kernels import PortableKernels


class CudaKernels(PortableKernels):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.attentions: list[TiledAttention] = []

    def linear(self, weights: LinearWeights) -> Operation:
        if not weights.gated:
            return super().linear(weights)
        product = super().linear(replace(weights, activation=None, gated=False))
        return Gated(product, weights.activation)

    def norm(self, weights: NormWeights) -> Operation:
        return Norm(self.backend, weights)

    def attention(self, spec: AttentionSpec) -> TiledAttention:
        self.attentions.append(TiledAttention(self.backend, spec, self.place_rotary(spec.rotary)))
        return self.attentions[-1]

    def add(self, residual: Tensor | Sum, update: Tensor, scale: float = 1.0) -> Activations:
        return Sum(residual.residual if isinstance(residual, Sum) else residual, update, scale)
