"""FP8 products and mixtures of experts on the bridge's ops."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gaudi_serve.kernels.hpu.backend import FP8, HpuBackend
from gaudi_serve.kernels.interface import DeviceOptions, ExpertWeights, LinearWeights, Operation
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.kernels import PortableKernels
from gaudi_serve.kernels.portable.layers import Product, Router, WideProduct, zero_overflowed
from gaudi_serve.kernels.portable.padding import PaddedBatch

_ACTIVATION_NAMES = {"silu": "silu", "gelu_tanh": "gelu"}  # Gaudi's GELU is the tanh form


class HpuKernels(PortableKernels):
    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(HpuBackend(options))

    def product(self, weights: LinearWeights) -> Product:
        kind = Fp8Product if self._multiplies_in_fp8(weights) else WideProduct
        return kind(self.backend, self._fit_range(weights))

    def experts(self, weights: ExpertWeights) -> Operation:
        in_fp8 = all(map(self._multiplies_in_fp8, [*weights.ups, *weights.downs]))
        weights = replace(
            weights,
            ups=[self._fit_range(up) for up in weights.ups],
            downs=[self._fit_range(down) for down in weights.downs],
        )
        return (Fp8Experts if in_fp8 else WideExperts)(self.backend, weights)

    def _multiplies_in_fp8(self, weights: LinearWeights) -> bool:
        """That takes one scale for each output, and rounds too much for who asked for float32."""
        return (
            weights.weight.dtype == FP8
            and weights.scales is not None
            and weights.scales.shape[1] == 1
            and self.backend.options.dtype == torch.bfloat16
        )

    def _fit_range(self, weights: LinearWeights) -> LinearWeights:
        """Halve FP8 weights for Gaudi 2, which is exact for all but the very smallest."""
        is_full_range = self.backend.max_fp8 == torch.finfo(FP8).max
        if is_full_range or weights.weight.dtype != FP8 or weights.scales is None:
            return weights
        halved = (weights.weight.bfloat16() / 2).to(FP8)
        return replace(weights, weight=halved, scales=weights.scales * 2)


class Fp8Product:
    def __init__(self, backend: Backend, weights: LinearWeights) -> None:
        assert weights.scales is not None
        self.max_fp8 = backend.max_fp8
        self.weight = backend.place(weights.weight, FP8)
        self.scales = backend.place(weights.scales.flatten(), torch.float32)
        self.bias = None if weights.bias is None else backend.place(weights.bias)

    def __call__(self, x: Tensor) -> Tensor:
        rounded, scales = _quantize_rows(x, self.max_fp8)
        return torch.ops.hpu.fp8_gemm_v2(
            A=rounded,
            trans_A=False,
            B=self.weight,
            trans_B=True,
            D=None,
            out_dtype=x.dtype,
            A_scale_inv=scales,
            B_scale_inv=self.scales,
            bias=self.bias,
            accumulate=False,
        )


class FusedExperts:
    """The bridge sends each token to its own experts, within a static shape."""

    def __init__(self, backend: Backend, weights: ExpertWeights) -> None:
        self.router = Router(backend, weights)
        self.activation = _ACTIVATION_NAMES[str(weights.ups[0].activation)]
        self.num_experts = len(weights.ups)

    def __call__(self, x: Tensor, inputs: PaddedBatch) -> Tensor:
        # An expert's tokens may share a scale. One that has overflowed stays so in the residual.
        x, _ = zero_overflowed(x)
        chosen, shares = self.router(x)
        return torch.ops.hpu.mixture_of_experts(
            expert_routing_table=chosen,
            router_weights=shares.to(x.dtype),
            permuted_weights=True,
            activation=self.activation,
            experts_min=0,
            experts_max=self.num_experts - 1,
            **self.operands(x),
        )

    def operands(self, x: Tensor) -> dict[str, Any]:
        raise NotImplementedError


class WideExperts(FusedExperts):
    def __init__(self, backend: Backend, weights: ExpertWeights) -> None:
        super().__init__(backend, weights)
        self.ups = [WideProduct(backend, up) for up in weights.ups]
        self.downs = [WideProduct(backend, down) for down in weights.downs]

    def operands(self, x: Tensor) -> dict[str, Any]:
        return {
            "hidden_states": x,
            "w12": [up.widen(x.dtype) for up in self.ups],
            "w3": [down.widen(x.dtype) for down in self.downs],
        }


class Fp8Experts(FusedExperts):
    def __init__(self, backend: Backend, weights: ExpertWeights) -> None:
        super().__init__(backend, weights)
        self.max_fp8 = backend.max_fp8
        self.ups = [Fp8Product(backend, up) for up in weights.ups]
        self.downs = [Fp8Product(backend, down) for down in weights.downs]

    def operands(self, x: Tensor) -> dict[str, Any]:
        rounded, scales = _quantize_rows(x, self.max_fp8)
        return {
            "hidden_states": rounded,
            "w12": [up.weight for up in self.ups],
            "w3": [down.weight for down in self.downs],
            "d_scale_hidden_states": scales,
            "d_scale_w12": [up.scales for up in self.ups],
            "d_scale_w3": [down.scales for down in self.downs],
        }


def _quantize_rows(x: Tensor, max_fp8: float) -> tuple[Tensor, Tensor]:
    """Each token has a scale of its own, so no calibration is needed and no neighbour matters."""
    scales = (x.abs().amax(-1, keepdim=True).float() + 1e-8) / max_fp8
    return torch.ops.hpu.cast_to_fp8_v2(x, scales.reciprocal(), False, False, FP8)[0], scales
