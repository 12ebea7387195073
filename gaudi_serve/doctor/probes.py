"""Each kernel on seeded weights, to compare a device with the portable one in float32."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.doctor import rig
from gaudi_serve.doctor.rig import MAX_TOKENS, NUM_FEATURES, VOCAB_SIZE
from gaudi_serve.kernels.interface import (
    AttentionSpec,
    Device,
    ExpertWeights,
    HeadWeights,
    Kernels,
    LinearWeights,
    LowRank,
    NormWeights,
    Operation,
    Rotary,
    Shape,
)
from gaudi_serve.kernels.sampling import LogitEdits, SampleRows

FP8 = torch.float8_e4m3fn
_HEAD_SIZE = 64  # so a row holds two query heads, a key head and a value head
_NUM_ADAPTERS = 2
_NUM_EXPERTS = 4
_PASSES = (  # three merged prompts, their next chunks over cached context, and a decode
    ("prefill", (range(140), range(5), range(40))),
    ("prefill", (range(140, 170), range(5, 6), range(40, 135))),
    ("decode", (range(170, 171), range(6, 7), range(135, 136))),
)


class Probe(NamedTuple):
    build: Callable[[Kernels], list[Operation]]
    attention: dict[str, Any] | None = None  # fields of the spec of an attention that goes first
    rounds_to_fp8: bool = False  # activations or the cache may, so the tolerance is wider
    has_fp8_cache: bool = False
    overflows: bool = False  # in the second sequence


def _noise(*shape: int, seed: int = 0) -> Tensor:
    """Exact in bfloat16, so that both devices get the same weights."""
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).bfloat16().float()


def _weights(
    outputs: int = NUM_FEATURES,
    inputs: int = NUM_FEATURES,
    narrow: torch.dtype | None = None,
    groups: int = 1,
    seed: int = 0,
    **fields: Any,
) -> LinearWeights:
    weight = _noise(outputs, inputs, seed=seed) / 16
    if narrow is None:
        return LinearWeights(weight, **fields)
    grouped = weight.unflatten(1, (groups, -1))
    scales = grouped.abs().amax(-1) / (448 if narrow == FP8 else 127)
    narrowed = (grouped / scales[..., None]).round().flatten(1).to(narrow)
    return LinearWeights(narrowed, scales=scales, **fields)


def _norm(size: int = NUM_FEATURES, **fields: Any) -> NormWeights:
    return NormWeights(1 + _noise(size) / 4, eps=1e-5, **fields)


def _rotary(pairs: int) -> Rotary:
    angles = torch.arange(MAX_TOKENS)[:, None] * torch.logspace(0, -3, pairs)
    return Rotary(angles.cos(), angles.sin())


def _experts(narrow: torch.dtype | None) -> ExpertWeights:
    return ExpertWeights(
        router=torch.eye(_NUM_EXPERTS, NUM_FEATURES),  # exact, so rounding changes no choice
        num_chosen=2,
        renormalize=True,
        ups=[
            _weights(256, narrow=narrow, seed=i, activation="silu", gated=True)
            for i in range(_NUM_EXPERTS)
        ],
        downs=[_weights(inputs=128, narrow=narrow, seed=i) for i in range(_NUM_EXPERTS)],
    )


def _linear(*sizes: int, **fields: Any) -> Callable[[Kernels], list[Operation]]:
    return lambda kernels: [kernels.linear(_weights(*sizes, **fields))]  # type: ignore[arg-type]


_BIAS = _noise(NUM_FEATURES, seed=1)
_ADAPTERS = LowRank(
    _noise(_NUM_ADAPTERS, 8, NUM_FEATURES) / 16, _noise(_NUM_ADAPTERS, NUM_FEATURES, 8, seed=1) / 4
)
_OUTPUT = _linear(NUM_FEATURES, 2 * _HEAD_SIZE)
_HEAD_NORMS = {"query_norm": _norm(_HEAD_SIZE), "key_norm": _norm(_HEAD_SIZE)}

PROBES = {
    "RMS norm": Probe(lambda kernels: [kernels.norm(_norm())]),
    "layer norm": Probe(lambda kernels: [kernels.norm(_norm(bias=_BIAS, centered=True))]),
    "linear, GELU": Probe(_linear(bias=_BIAS, activation="gelu_tanh")),
    "linear, gated": Probe(_linear(2 * NUM_FEATURES, activation="silu", gated=True)),
    "linear, INT8": Probe(_linear(narrow=torch.int8)),
    "linear, FP8": Probe(_linear(narrow=FP8, bias=_BIAS), rounds_to_fp8=True),
    "linear, FP8 blocks": Probe(_linear(narrow=FP8, groups=2)),
    "adapters": Probe(_linear(adapters=_ADAPTERS)),
    "experts": Probe(lambda kernels: [kernels.experts(_experts(None))]),
    "experts, FP8": Probe(lambda kernels: [kernels.experts(_experts(FP8))], rounds_to_fp8=True),
    "attention, overflow": Probe(_OUTPUT, {}, overflows=True),
    "attention, window, cap": Probe(_OUTPUT, {"window": 24, "softcap": 2.0}),
    "attention, norms, FP8 cache": Probe(
        _OUTPUT,
        {"rotary": _rotary(_HEAD_SIZE // 4), "large_scores": True, **_HEAD_NORMS},
        rounds_to_fp8=True,
        has_fp8_cache=True,
    ),
}


def run_probe(probe: Probe, device: Device, block_size: int) -> NDArray:
    kernels = device.kernels
    operations = probe.build(kernels)
    num_blocks = 3 * -(-MAX_TOKENS // block_size)
    if probe.attention is not None:
        spec = AttentionSpec(2, 1, _HEAD_SIZE, scale=0.2, rotary=_rotary(_HEAD_SIZE // 2))
        attention = kernels.attention(replace(spec, **probe.attention))
        attention.allocate(num_blocks)
        operations.insert(0, attention)
    table = _noise(VOCAB_SIZE + 1, NUM_FEATURES)
    table[:, :_NUM_EXPERTS] = table[:, :_NUM_EXPERTS].argsort() / 2  # the router's, with no ties
    table[VOCAB_SIZE] = torch.inf
    model = _chain(kernels, table, operations)
    head = kernels.head(HeadWeights(_noise(VOCAB_SIZE, NUM_FEATURES, seed=2) / 16))

    results = []
    for index, (phase, chunks) in enumerate(
        _PASSES if probe.attention is not None else _PASSES[:1]
    ):
        batch = rig.make_batch(chunks, block_size, _NUM_ADAPTERS)
        if probe.overflows:
            batch.token_ids[batch.starts[1]] = VOCAB_SIZE
        shape = Shape("prefill", MAX_TOKENS, num_blocks if index else 0)
        if phase == "decode":
            shape = Shape("decode", 4, num_blocks)
        results.append(rig.read_logprobs(device, model, head, batch, shape))
    return np.concatenate(results)


def run_sampler(device: Device, block_size: int) -> NDArray:
    """The tokens drawn with every feature, from logits that are exact in bfloat16."""
    kernels = device.kernels
    model = _chain(kernels, torch.eye(NUM_FEATURES).repeat(VOCAB_SIZE // NUM_FEATURES, 1), [])
    head = kernels.head(HeadWeights(2 * _noise(VOCAB_SIZE, NUM_FEATURES)))
    num_rows = 200
    batch = rig.make_batch([range(num_rows)], block_size)
    shape = Shape("prefill", MAX_TOKENS, 0)
    return rig.sample(device, model, head, batch, shape, _varied_rows(num_rows)).token_ids


def _chain(kernels: Kernels, table: Tensor, operations: list[Operation]) -> rig.Model:
    embed, apply = kernels.region(kernels.embedding(table)), kernels.region(_apply)
    return lambda inputs: apply(operations, embed(inputs), inputs) if operations else embed(inputs)


def _apply(operations: list[Operation], x: Any, inputs: Any) -> Any:
    for operation in operations:
        x = operation(x, inputs)
    return x


def _varied_rows(num_rows: int) -> SampleRows:
    random = np.random.default_rng(0)

    def pick(*choices: float, size: int = num_rows) -> NDArray:
        return random.choice(np.array(choices, np.float32), size)

    rows, token_ids = np.nonzero(random.random((num_rows, VOCAB_SIZE)) < 0.2)
    edits = (pick(*choices, size=len(rows)) for choices in [(0, 2, -np.inf), (1, 1.5), (0, -1)])
    return SampleRows(
        keys=random.integers(2**32, size=num_rows, dtype=np.uint32),
        temperatures=pick(0, 0.7, 1.5),
        top_ks=pick(0, 5, 50).astype(np.int32),
        top_ps=pick(1, 0.9, 0.5),
        min_ps=pick(0, 0.05),
        edits=LogitEdits(rows.astype(np.int32), token_ids.astype(np.int32), *edits),
        allowed=random.integers(-(2**31), 2**31, (num_rows, VOCAB_SIZE // 32), np.int32),
    )
