"""Builds a decoder's operations on a torch backend."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gaudi_serve.kernels.interface import (
    AttentionSpec,
    ExpertWeights,
    Function,
    HeadWeights,
    LinearWeights,
    NormWeights,
    Operation,
    Rotary,
)
from gaudi_serve.kernels.portable.attention import PagedAttention
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.layers import (
    DenseExperts,
    Embedding,
    Linear,
    Norm,
    Product,
    Router,
    WideProduct,
)
from gaudi_serve.kernels.portable.padding import PaddedBatch


class PortableKernels:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.attentions: list[PagedAttention] = []
        # From the host's copy to the device's, so that what the model shares is stored once.
        self._tables = WeakTensorKeyDictionary()
        self._rotaries: WeakKeyDictionary[Rotary, Rotary] = WeakKeyDictionary()

    def embedding(
        self, table: Tensor, scale: float = 1.0, position_table: Tensor | None = None
    ) -> Callable[[PaddedBatch], Tensor]:
        return Embedding(self.backend, self._place_table(table), scale, position_table)

    def linear(self, weights: LinearWeights) -> Linear:
        return Linear(self.backend, weights, self.product(weights))

    def product(self, weights: LinearWeights) -> Product:
        return WideProduct(self.backend, weights)

    def experts(self, weights: ExpertWeights) -> Operation:
        pairs = zip(map(self.linear, weights.ups), map(self.linear, weights.downs), strict=True)
        return DenseExperts(Router(self.backend, weights), list(pairs))

    def norm(self, weights: NormWeights) -> Operation:
        return Norm(self.backend, weights)

    def attention(self, spec: AttentionSpec) -> PagedAttention:
        rotary = spec.rotary and self._place_rotary(spec.rotary)
        self.attentions.append(PagedAttention(self.backend, spec, rotary))
        return self.attentions[-1]

    def head(self, weights: HeadWeights) -> HeadWeights:
        return HeadWeights(self._place_table(weights.weight), weights.scale, weights.softcap)

    def add(self, residual: Tensor, update: Tensor, scale: float = 1.0) -> Tensor:
        return residual.add(update, alpha=scale)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self.backend.all_reduce(x) if self.backend.options.num_ranks > 1 else x

    def region(self, function: Function) -> Function:
        return self.backend.compile(function)

    def _place_table(self, table: Tensor) -> Tensor:
        if table not in self._tables:
            self._tables[table] = self.backend.place(table)
        return self._tables[table]

    def _place_rotary(self, rotary: Rotary) -> Rotary:
        if rotary not in self._rotaries:
            cos, sin = (self.backend.place(t, torch.float32) for t in (rotary.cos, rotary.sin))
            self._rotaries[rotary] = Rotary(cos, sin)
        return self._rotaries[rotary]
