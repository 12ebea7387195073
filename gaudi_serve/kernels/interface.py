"""What a device provides: the operations of a decoder, a way to run them, and a sampler.

A decoder builds its operations once, handing over weights that the device stores in a layout of
its own. It then only passes `Activations` from one operation to the next, and never looks inside.
So a device is free to compile those calls, or to record, fuse and replay them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.sampling import SampleRows, Samples

type Activations = Any  # [tokens, features], in the device's own form
type Inputs = Any  # a `Batch` in the device's own form
type Head = Any
type PendingSamples = Any
Function = TypeVar("Function", bound=Callable[..., Any])

Activation = Literal["silu", "gelu_tanh"]
NO_ADAPTER = -1


@dataclass(frozen=True)
class LowRank:
    """The LoRA adapters of one layer: adapter a adds up[a] @ down[a] to its weight."""

    down: Tensor  # [adapters, rank, inputs]; zeros pad the smaller ranks
    up: Tensor  # [adapters, outputs, rank], with the adapter's scale folded in


@dataclass(frozen=True)
class LinearWeights:
    weight: Tensor  # [outputs, inputs]; int8 or float8_e4m3fn exactly when there are scales
    bias: Tensor | None = None  # [outputs]
    activation: Activation | None = None
    gated: bool = False  # the result is activation(first half of the outputs) * second half
    scales: Tensor | None = None  # [outputs, groups]: each multiplies inputs / groups neighbours
    adapters: LowRank | None = None


@dataclass(frozen=True)
class ExpertWeights:
    """A token takes the experts with the largest softmax(router @ x), weighted by that value."""

    router: Tensor  # [experts, features]
    num_chosen: int
    renormalize: bool  # the chosen experts' weights are divided by their sum
    ups: Sequence[LinearWeights]  # gated, with no bias or adapter
    downs: Sequence[LinearWeights]


@dataclass(frozen=True)
class NormWeights:
    weight: Tensor  # [features]
    eps: float
    bias: Tensor | None = None
    centered: bool = False  # layer norm; otherwise RMS norm


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns feature i of a head with feature i + pairs; features from 2 * pairs on stay put."""

    cos: Tensor  # [rows, pairs], float32
    sin: Tensor


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None  # one object, shared by the layers
    query_norm: NormWeights | None = None  # of each head, before the rotation
    key_norm: NormWeights | None = None
    window: int | None = None  # a token sees this many positions, its own included
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)
    large_scores: bool = False  # as when keys have a bias: bfloat16 would round them too coarsely


@dataclass(frozen=True)
class HeadWeights:
    weight: Tensor  # [vocabulary, features]
    scale: float = 1.0
    softcap: float | None = None  # applied after the scale


class Shape(NamedTuple):
    """The sizes to which a static-shape device pads a batch."""

    phase: Literal["prefill", "decode"]
    num_tokens: int
    num_blocks: int  # prefill: blocks that hold context; decode: all blocks of all rows


@dataclass(frozen=True)
class Batch:
    """The new tokens of several sequences, end to end on one axis, with no padding.

    Sequences may share the blocks of their context, but never a block that this batch writes.
    """

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    rotary_rows: NDArray[np.int32]  # [tokens]: the position, unless the table has two parts
    adapters: NDArray[np.int32]  # [tokens]: an index into `LowRank`, or NO_ADAPTER
    starts: NDArray[np.int32]  # [sequences + 1]: sequence i has tokens starts[i] to starts[i + 1]
    block_tables: NDArray[np.int32]  # [sequences, blocks]; entries past its last token are junk
    output_tokens: NDArray[np.int32]  # ascending: the tokens whose results will be sampled from


class Operation(Protocol):
    def __call__(self, x: Activations, inputs: Inputs, /) -> Activations: ...


class Attention(Protocol):
    """Causal attention over one layer's paged KV cache, which it owns.

    A non-finite value never reaches another sequence, even one that reuses its block later.
    """

    def allocate(self, num_blocks: int) -> None:
        """Replace the cache with an empty one."""

    def __call__(self, qkv: Activations, inputs: Inputs, /) -> Activations:
        """[tokens, query heads then key heads then value heads] to [tokens, query heads]."""


class Kernels(Protocol):
    """Weights arrive on the host, in any floating-point type."""

    def embedding(
        self, table: Tensor, scale: float = 1.0, position_table: Tensor | None = None
    ) -> Callable[[Inputs], Activations]:
        """table[token] * scale + position_table[position]"""

    def linear(self, weights: LinearWeights) -> Operation: ...

    def experts(self, weights: ExpertWeights) -> Operation: ...

    def norm(self, weights: NormWeights) -> Operation: ...

    def attention(self, spec: AttentionSpec) -> Attention: ...

    def head(self, weights: HeadWeights) -> Head: ...

    def add(self, residual: Activations, update: Activations, scale: float = 1.0) -> Activations:
        """residual + update * scale. The caller uses neither of the two again."""

    def all_reduce(self, x: Activations) -> Activations:
        """The sum over the ranks of torch's default process group. The caller drops `x`."""

    def region(self, function: Function) -> Function:
        """Mark a part of the pass as one graph, which every layer that calls it alike shares."""


@dataclass(frozen=True)
class DeviceOptions:
    dtype: torch.dtype
    cache_dtype: torch.dtype  # `dtype`, or float8_e4m3fn: unscaled, and saturating
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    fingerprint: str  # of the model and its settings, for caches of compiled graphs
    rank: int = 0
    num_ranks: int = 1


class DeviceCounters(NamedTuple):
    num_compiles: int = 0
    num_cpu_fallbacks: int = 0


class Device(Protocol):
    static_shapes: ClassVar[bool]
    """Whether batches are padded to a `Shape`. If not, prefill and decode share one batch."""

    compiles_shapes: ClassVar[bool]
    """Whether each new `Shape` costs a compile, so that warm-up must run them all."""

    collective_backend: ClassVar[str]  # torch.distributed's name for it
    default_block_size: ClassVar[int]
    default_max_num_batched_tokens: ClassVar[int]

    def __init__(self, options: DeviceOptions) -> None: ...

    @property
    def kernels(self) -> Kernels: ...

    @property
    def default_cache_bytes(self) -> int | None:
        """None takes all the memory that is spare."""

    @property
    def num_free_rows(self) -> int:
        """How many tokens a pass without a `Shape` computes in about the time of one."""

    def run(
        self, model: Callable[[Inputs], Activations], batch: Batch, shape: Shape | None
    ) -> Activations:
        """Start a forward pass. Its result is valid until the next one starts."""

    def sample(self, hidden: Activations, head: Head, rows: SampleRows) -> PendingSamples:
        """Start to sample from the last forward pass, one row for each of its `output_tokens`."""

    def fetch(self, pending: Sequence[PendingSamples]) -> list[Samples]:
        """Wait for the device: the one synchronisation of a step, even with nothing pending."""

    def spare_memory_bytes(self) -> int:
        """The memory that a cache may take, leaving room for the largest pass run so far."""

    def counters(self) -> DeviceCounters:
        """Totals since the device was opened."""
