"""`torch.ops.hpu`, under the bridge's schemas. Each op checks its operands' layout and dtype."""

import torch
import torch.nn.functional as F

from habana_frameworks import require
from habana_frameworks.torch._card import FP8, card

WIDE = (torch.bfloat16, torch.float32)
library = torch.library.Library("hpu", "DEF")


def op(schema, fake):
    def register(function):
        name = schema.partition("(")[0]
        library.define(schema)
        library.impl(name, function, "CPU")
        torch.library.register_fake(f"hpu::{name}", fake, lib=library)
        return function

    return register


def like_first(x, *_):
    return x.new_empty(x.shape)


def _require_alike(name, *tensors):
    dtypes = {tensor.dtype for tensor in tensors}
    require(len(dtypes) == 1 and dtypes <= set(WIDE), f"{name} takes one dtype, not {dtypes}")


def _round_to_fp8(x):
    # Past the range, a value becomes NaN here, so that relying on saturation shows.
    return torch.where(x.abs() <= card.max_fp8 * 1.02, x, torch.nan).to(FP8)


@op("rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> Tensor", like_first)
def rms_norm(x, gamma, epsilon):
    require(x.ndim == 3 and gamma.shape == x.shape[-1:], "FusedRMSNorm takes three axes")
    _require_alike("FusedRMSNorm", x, gamma)
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma).to(x.dtype)


@op(
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset,"
    " int mode) -> Tensor",
    like_first,
)
def rotary_pos_embedding(x, sin, cos, position_ids, offset, mode):
    is_known = position_ids is None and offset == 0 and mode == 0
    require(is_known, "the double knows only the blockwise rotation, with no offset")
    is_laid_out = x.ndim == 3 and cos.shape == sin.shape == (len(x), 1, x.shape[2])
    require(is_laid_out, "rotary takes [tokens, heads, dim] and tables of [tokens, 1, dim]")
    _require_alike("rotary", x, sin, cos)
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat([-second, first], -1) * sin).contiguous()


@op(
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor mask, float scale, str softmax_mode)"
    " -> Tensor",
    like_first,
)
def sdpa_recomp_fwd(q, k, v, mask, scale, softmax_mode):
    is_laid_out = q.ndim == 4 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    require(is_laid_out, "FusedSDPA takes [batch, heads, tokens, dim]")
    require(mask.shape == (len(q), 1, q.shape[2], k.shape[2]), "FusedSDPA's mask has four axes")
    _require_alike("FusedSDPA", q, k, v, mask)
    modes = ("none", "fast", "fp32") if q.dtype == torch.bfloat16 else ("none",)
    require(softmax_mode in modes, f"FusedSDPA has no {softmax_mode} softmax in {q.dtype}")
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for x in (k, v))
    return ((q.float() @ k.mT * scale + mask).softmax(-1) @ v).to(q.dtype)


def _fake_cast(x, scale=None, stochastic=False, is_amax=False, dtype=None):
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(0)


_CAST_REST = "bool stochastic_rounding, bool is_amax, ScalarType dtype) -> (Tensor, Tensor)"


@op(f"cast_to_fp8_v2.scalar(Tensor input, float scale, {_CAST_REST}", _fake_cast)
@op(f"cast_to_fp8_v2(Tensor input, Tensor? scale, {_CAST_REST}", _fake_cast)
def cast_to_fp8_v2(x, scale, stochastic_rounding, is_amax, dtype):
    require(x.dtype in WIDE and dtype == FP8, "cast_to_fp8_v2 casts a wide type to E4M3")
    require(not stochastic_rounding, "stochastic rounding would make requests unrepeatable")
    return _round_to_fp8(x.float() * scale).contiguous(), x.new_empty(0)


@op(
    "cast_from_fp8.scalar(Tensor input, float scale, ScalarType out_dtype) -> Tensor",
    lambda x, scale, dtype: x.new_empty(x.shape, dtype=dtype),
)
def cast_from_fp8(x, scale, out_dtype):
    require(x.dtype == FP8 and out_dtype in WIDE, "cast_from_fp8 casts E4M3 to a wide type")
    return (x.float() * scale).to(out_dtype).contiguous()


@op(
    "fp8_gemm_v2(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype,"
    " Tensor? A_scale_inv, Tensor? B_scale_inv, Tensor? bias, bool accumulate) -> Tensor",
    lambda a, _, b, trans, d, dtype, *rest: a.new_empty(
        len(a), len(b if trans else b.T), dtype=dtype
    ),
)
def fp8_gemm_v2(a, trans_a, b, trans_b, d, out_dtype, a_scales, b_scales, bias, accumulate):
    require(not (trans_a or accumulate) and d is None, "the double knows only the plain product")
    require(a.dtype == b.dtype == FP8 and a.ndim == b.ndim == 2, "fp8_gemm_v2 takes FP8 matrices")
    require(bias is None or bias.dtype == out_dtype, "fp8_gemm_v2's bias has the result's dtype")
    result = _scaled_product(a, a_scales, b if trans_b else b.T, b_scales)
    return (result if bias is None else result + bias).to(out_dtype)


def _scaled_product(x, row_scales, weight, scales):
    require(row_scales.shape == (len(x), 1), "an FP8 product takes a scale for each row")
    require(scales.shape == (len(weight),), "an FP8 product takes a scale for each output")
    require(row_scales.dtype == scales.dtype == torch.float32, "FP8 scales are float32")
    return F.linear(x.float(), weight.float()) * row_scales * scales


_EXPERTS = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_OPTIONS = "bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"


def _fake_mixture(x, chosen, shares, *_):
    return shares.new_empty(x.shape)


@op(
    f"mixture_of_experts.fused_weights({_EXPERTS}, Tensor[] w12, Tensor[] w3, {_OPTIONS}",
    _fake_mixture,
)
def wide_mixture(x, chosen, shares, w12, w3, *options):
    _require_alike("mixture_of_experts", x, shares, *w12, *w3)
    return _mix(
        lambda rows, expert: F.linear(x[rows], w12[expert]),
        lambda inner, expert: F.linear(inner, w3[expert]),
        *(chosen, shares, w3, *options),
    )


@op(
    f"mixture_of_experts.fp8_fused_weights_dynamic({_EXPERTS}, Tensor[] w12, Tensor[] w3,"
    f" Tensor d_scale_hidden_states, Tensor[] d_scale_w12, Tensor[] d_scale_w3, {_OPTIONS}",
    _fake_mixture,
)
def fp8_mixture(x, chosen, shares, w12, w3, x_scales, w12_scales, w3_scales, *options):
    require({t.dtype for t in (x, *w12, *w3)} == {FP8}, "this mixture takes FP8 throughout")

    def down(inner, expert):
        scale = inner.abs().max() / card.max_fp8 + 1e-12  # the worst case: one for all its tokens
        rounded, scales = _round_to_fp8(inner / scale), scale.expand(len(inner), 1)
        return _scaled_product(rounded, scales, w3[expert], w3_scales[expert])

    return _mix(
        lambda rows, e: _scaled_product(x[rows], x_scales[rows], w12[e], w12_scales[e]),
        *(down, chosen, shares, w3, *options),
    )


def _mix(up, down, chosen, shares, w3, permuted_weights, activation, experts_min, experts_max):
    require(permuted_weights, "the double knows only weights of [outputs, inputs]")
    require(chosen.dtype == torch.int64 and chosen.shape == shares.shape, "a bad routing table")
    require((experts_min, experts_max) == (0, len(w3) - 1), "the range of experts is inclusive")
    activations = {"silu": F.silu, "gelu": lambda x: F.gelu(x, approximate="tanh")}
    require(activation in activations, f"mixture_of_experts has no activation {activation}")
    total = torch.zeros(len(chosen), len(w3[0]))
    for expert in chosen.unique().tolist():
        rows, ranks = torch.nonzero(chosen == expert, as_tuple=True)
        gate, value = up(rows, expert).chunk(2, -1)
        result = down(activations[activation](gate) * value, expert)
        total.index_add_(0, rows, result.float() * shares[rows, ranks, None])
    return total.to(shares.dtype)
