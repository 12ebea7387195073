"""The operations that treat each token alone. A non-finite value stays in its own row."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_serve.kernels.interface import ExpertWeights, LinearWeights, LowRank, NormWeights
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.padding import PaddedBatch

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}

Product = Callable[[Tensor], Tensor]  # x @ weight.T + bias

OVERFLOW = 1e15  # below it, no product of two rows can leave float32's range


def zero_overflowed(x: Tensor) -> tuple[Tensor, Tensor]:
    """x with zeros in each row that has overflowed, and [tokens, 1]: whether a row has not."""
    is_sound = (x.abs() < OVERFLOW).all(-1, keepdim=True)
    return torch.where(is_sound, x, 0), is_sound


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


class Embedding:
    def __init__(
        self, backend: Backend, table: Tensor, scale: float, position_table: Tensor | None
    ) -> None:
        self.table = table  # on the device already, since the head may share it
        self.scale = scale
        self.position_table = None if position_table is None else backend.place(position_table)

    def __call__(self, inputs: PaddedBatch) -> Tensor:
        x = self.table.index_select(0, inputs.tokens.ids) * self.scale
        if self.position_table is None:
            return x
        return x + self.position_table.index_select(0, inputs.tokens.positions)


class Norm:
    def __init__(self, backend: Backend, weights: NormWeights) -> None:
        self.backend = backend
        self.weight = backend.place(weights.weight, torch.float32)
        self.bias = None if weights.bias is None else backend.place(weights.bias)
        self.eps = weights.eps
        self.centered = weights.centered

    def __call__(self, x: Tensor, inputs: PaddedBatch) -> Tensor:
        if self.centered:
            x = F.layer_norm(x.float(), self.weight.shape, self.weight, eps=self.eps).to(x.dtype)
        else:
            x = self.backend.rms_norm(x, self.weight, self.eps)
        return x if self.bias is None else x + self.bias


class WideProduct:
    """Multiplies in the model's precision. An 8-bit weight is widened for each call."""

    def __init__(self, backend: Backend, weights: LinearWeights) -> None:
        self.bias = None if weights.bias is None else backend.place(weights.bias)
        if weights.scales is None:
            self.weight, self.scales = backend.place(weights.weight), None
        else:
            self.weight = backend.place(weights.weight, weights.weight.dtype)
            self.scales = backend.place(weights.scales[..., None], torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.widen(x.dtype), self.bias)

    def widen(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.weight
        groups = self.weight.to(dtype).unflatten(1, (self.scales.shape[1], -1))
        return (groups * self.scales).flatten(1).to(dtype)


class Adapters:
    """All adapters side by side, as one of a larger rank. A token keeps its own one's columns."""

    def __init__(self, backend: Backend, weights: LowRank) -> None:
        num_adapters, rank, _ = weights.down.shape
        self.down = backend.place(weights.down.flatten(0, 1))
        self.up = backend.place(weights.up.transpose(0, 1).flatten(1))
        self.owners = backend.place(torch.arange(num_adapters).repeat_interleave(rank), torch.int32)

    def __call__(self, x: Tensor, inputs: PaddedBatch) -> Tensor:
        is_own = inputs.tokens.adapters[:, None] == self.owners
        return F.linear(torch.where(is_own, F.linear(x, self.down), 0), self.up)


class Linear:
    def __init__(self, backend: Backend, weights: LinearWeights, product: Product) -> None:
        self.product = product
        self.adapters = None if weights.adapters is None else Adapters(backend, weights.adapters)
        self.activation = weights.activation
        self.gated = weights.gated

    def __call__(self, x: Tensor, inputs: PaddedBatch) -> Tensor:
        y = self.product(x)
        if self.adapters is not None:
            y = y + self.adapters(x, inputs)
        if not self.gated:
            return self._activate(y)
        gate, value = y.chunk(2, dim=-1)
        return self._activate(gate) * value

    def _activate(self, x: Tensor) -> Tensor:
        return x if self.activation is None else ACTIVATIONS[self.activation](x)


class Router:
    def __init__(self, backend: Backend, weights: ExpertWeights) -> None:
        self.weight = backend.place(weights.router)
        self.num_chosen = weights.num_chosen
        self.renormalize = weights.renormalize

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares of it, both [tokens, chosen]."""
        shares, chosen = F.linear(x, self.weight).float().softmax(-1).topk(self.num_chosen)
        return chosen, shares / shares.sum(-1, keepdim=True) if self.renormalize else shares


class DenseExperts:
    """Runs every expert on every token, since sending each its own would take dynamic shapes."""

    def __init__(self, router: Router, experts: list[tuple[Linear, Linear]]) -> None:
        self.router = router
        self.experts = experts

    def __call__(self, x: Tensor, inputs: PaddedBatch) -> Tensor:
        chosen, shares = self.router(x)
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, (up, down) in enumerate(self.experts):
            share = (shares * (chosen == index)).sum(-1, keepdim=True)
            total = total + torch.where(share == 0, 0, down(up(x, inputs), inputs) * share)
        return total.to(x.dtype)
