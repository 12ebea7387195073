"""Norms and gates, each in one launch. They compute in float32, and round once."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from gaudi_serve.kernels.interface import Activation, NormWeights, Operation
from gaudi_serve.kernels.portable.backend import Backend

_GATE_WIDTH = 1024


@dataclass
class Sum:
    """residual + update * scale, which the norm that comes next adds up in `residual`."""

    residual: Tensor
    update: Tensor
    scale: float


class Norm:
    def __init__(self, backend: Backend, weights: NormWeights) -> None:
        self._weight = backend.place(weights.weight, torch.float32)
        self._bias = None if weights.bias is None else backend.place(weights.bias, torch.float32)
        self._eps, self._centered = weights.eps, weights.centered

    def __call__(self, x: Tensor | Sum, inputs: object) -> Tensor:
        x, update, scale = (x.residual, x.update, x.scale) if isinstance(x, Sum) else (x, None, 1)
        result = torch.empty_like(x)
        self._launch(x, update, scale, result)
        return result

    def apply_in_place(self, heads: Tensor) -> None:
        """To each head of [tokens, heads * features], which may be some columns of a matrix."""
        self._launch(heads, None, 1, heads)

    def _launch(self, x: Tensor, update: Tensor | None, scale: float, result: Tensor) -> None:
        size = len(self._weight)
        width = triton.next_power_of_2(size)
        _normalize[len(x), x.shape[1] // size](
            *(x, update, result, self._weight, self._bias, float(scale), self._eps),
            stride=x.stride(0),
            size=size,
            width=width,
            centered=self._centered,
            num_warps=min(max(width // 256, 1), 16),
        )


@triton.jit
def _normalize(
    x: tl.tensor,
    update: tl.tensor,
    result: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: float,
    eps: float,
    stride: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
    centered: tl.constexpr,
) -> None:
    features = tl.arange(0, width)
    is_feature = features < size
    places = tl.program_id(0).to(tl.int64) * stride + tl.program_id(1) * size + features
    weights = tl.load(weight + features, is_feature)
    row = tl.load(x + places, is_feature, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + places, is_feature, 0.0).to(tl.float32) * scale
        tl.store(x + places, row, is_feature)
    if centered:
        row = tl.where(is_feature, row - tl.sum(row) / size, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / size + eps) * weights
    if bias is not None:
        row += tl.load(bias + features, is_feature)
    tl.store(result + places, row, is_feature)


@dataclass(frozen=True)
class Gated:
    """activation(first half of a product's outputs) * second half"""

    product: Operation
    activation: Activation | None

    def __call__(self, x: Tensor, inputs: object) -> Tensor:
        halves = self.product(x, inputs)
        num_tokens, size = len(halves), halves.shape[1] // 2
        result = halves.new_empty(num_tokens, size)
        grid = num_tokens, triton.cdiv(size, _GATE_WIDTH)
        _gate[grid](halves, result, self.activation, size, _GATE_WIDTH)
        return result


@triton.jit
def _gate(
    halves: tl.tensor,
    result: tl.tensor,
    activation: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    features = tl.program_id(1) * width + tl.arange(0, width)
    is_feature = features < size
    row = tl.program_id(0).to(tl.int64) * size
    gate = tl.load(halves + 2 * row + features, is_feature).to(tl.float32)
    value = tl.load(halves + 2 * row + size + features, is_feature).to(tl.float32)
    if activation == "silu":
        gate *= tl.sigmoid(gate)
    elif activation == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(activation is None)
    tl.store(result + row + features, gate * value, is_feature)
