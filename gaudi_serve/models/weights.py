"""One rank's share of a checkpoint's weights, in the form that kernels take.

A rank has some of the heads and a stretch of each MLP: so rows of the projections into those,
and columns of the projections out of them, whose results the ranks then add up.
"""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.interface import ExpertWeights, HeadWeights, LinearWeights, NormWeights
from gaudi_serve.models.adapters import AdapterWeights
from gaudi_serve.models.architecture import ACTIVATIONS, Experts
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.quantization import DTYPES, Matrix, quantize, stack
from gaudi_serve.models.tensors import OnProgress, Part, Tensors


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, rank: int, num_ranks: int, on_progress: OnProgress
    ) -> None:
        self._model = model = checkpoint.architecture
        model.check_parallel_size(num_ranks)
        self._rank, self._num_ranks = rank, num_ranks
        self.num_heads = model.num_heads // num_ranks
        self.num_kv_heads = max(1, model.num_kv_heads // num_ranks)  # a copy, if there are too few
        self._queries = self._heads(rank * self.num_heads, self.num_heads)
        self._keys = self._heads(rank * model.num_kv_heads // num_ranks, self.num_kv_heads)

        self._scheme = checkpoint.quantization_scheme
        self._quantize_to = None if self._scheme else checkpoint.settings.quantization
        self._adapters = AdapterWeights(checkpoint.adapters)
        self._tensors = Tensors.of_model(checkpoint.files, on_progress)
        self._tensors.restore_root(model.names.root, model.names.head)

    # Outside the layers

    def embedding(self) -> Tensor:
        model, names = self._model, self._model.names
        module = names.root + names.embedding
        if model.tied_head and not self._has(module) and self._has(names.head):
            module = names.head
        return self._table(module, model.vocab_size)

    def position_embedding(self, num_positions: int) -> Tensor | None:
        names = self._model.names
        if names.position_embedding is None:
            return None
        return self._table(names.root + names.position_embedding, num_positions)

    def head(self, embedding: Tensor) -> HeadWeights:
        """As in transformers, a stored head is used even if the config says that it is tied."""
        model = self._model
        weight = embedding
        if not model.tied_head or self._has(model.names.head):
            stored = self._table(model.names.head, model.vocab_size)
            weight = embedding if torch.equal(stored, embedding) else stored
        return HeadWeights(weight, model.logit_scale, model.logit_softcap)

    def norm(self, module: str, size: int | None = None) -> NormWeights:
        model = self._model
        size = size or model.hidden_size
        weight = self._tensors.view(f"{module}.weight", (size,)).float() + model.norm_offset
        bias = self._bias([Part(module, (size, 1))], model.layer_norm)
        return NormWeights(weight, model.norm_eps, bias, centered=model.layer_norm)

    # Within the layer whose modules start with `prefix`

    def qkv(self, prefix: str) -> LinearWeights:
        model = self._model
        sizes = [model.head_size * n for n in (model.num_heads, *[model.num_kv_heads] * 2)]
        shares = [self._queries, self._keys, self._keys]
        return self._linear(self._rows(prefix, model.names.qkv, sizes, shares), model.qkv_bias)

    def attention_output(self, prefix: str) -> LinearWeights:
        model = self._model
        module, size = prefix + model.names.attention_output, model.num_heads * model.head_size
        return self._columns(module, size, self._queries, model.attention_output_bias)

    def mlp(self, prefix: str) -> tuple[LinearWeights, LinearWeights]:
        names = self._model.names
        return self._mlp(prefix, names.up, names.down, self._model.mlp_size)

    def experts(self, prefix: str, experts: Experts) -> ExpertWeights:
        if f"{prefix}mlp.experts.0.gate_up_proj.weight" in self._tensors:  # saved as one stack
            experts = replace(experts, module="mlp", up=("gate_up_proj",), down="down_proj")
        module = prefix + experts.module
        mlps = [
            self._mlp(f"{module}.experts.{index}.", experts.up, experts.down, experts.size)
            for index in range(experts.count)
        ]
        ups, downs = zip(*mlps, strict=True)
        router = self._table(f"{module}.gate", experts.count)
        return ExpertWeights(router, experts.num_chosen, experts.renormalize, ups, downs)

    def _mlp(
        self, prefix: str, up_names: tuple[str, ...], down_name: str, size: int
    ) -> tuple[LinearWeights, LinearWeights]:
        model = self._model
        share = slice(*(size * rank // self._num_ranks for rank in (self._rank, self._rank + 1)))
        count = 2 if model.gated_mlp else 1
        parts = self._rows(prefix, up_names, [size] * count, [share] * count)
        up = self._linear(parts, model.mlp_bias)
        up = replace(up, activation=ACTIVATIONS[model.activation], gated=model.gated_mlp)
        return up, self._columns(prefix + down_name, size, share, model.mlp_bias)

    # Cutting

    def _heads(self, first: int, count: int) -> slice:
        return slice(first * self._model.head_size, (first + count) * self._model.head_size)

    def _rows(
        self, prefix: str, names: tuple[str, ...], sizes: list[int], shares: list[slice]
    ) -> list[Part]:
        """A share of each of several projections, which are stored apart or in one module."""
        inputs = self._model.hidden_size
        if len(names) > 1:
            return [
                Part(prefix + name, (size, inputs), share)
                for name, size, share in zip(names, sizes, shares, strict=True)
            ]
        *starts, outputs = accumulate(sizes, initial=0)
        return [
            Part(prefix + names[0], (outputs, inputs), slice(at + share.start, at + share.stop))
            for at, share in zip(starts, shares, strict=True)
        ]

    def _columns(self, module: str, inputs: int, share: slice, has_bias: bool) -> LinearWeights:
        part = Part(module, (self._model.hidden_size, inputs), columns=share)
        weights = self._linear([part], has_bias)
        # The sum over the ranks must hold the bias once.
        return weights if self._rank == 0 else replace(weights, bias=None)

    # Reading

    def _linear(self, parts: list[Part], has_bias: bool) -> LinearWeights:
        weight, scales = stack([self._matrix(part) for part in parts])
        bias, adapters = self._bias(parts, has_bias), self._adapters.low_rank(parts)
        return LinearWeights(weight, bias, scales=scales, adapters=adapters)

    def _matrix(self, part: Part) -> Matrix:
        name = f"{part.module}.weight"
        if self._model.transposed:
            rows = self._tensors.view(name, part.shape[::-1]).T[part.rows]
        elif stored := self._quantized(part):
            return stored
        else:
            rows = self._tensors.view(name, part.shape)[part.rows]
        if self._quantize_to is None:
            return Matrix(rows[:, part.columns])
        # Whole rows set the scales, so that any number of ranks gives the same weights.
        weight, scales = quantize(rows, DTYPES[self._quantize_to])
        return Matrix(weight[:, part.columns], scales)

    def _quantized(self, part: Part) -> Matrix | None:
        return self._scheme.read(self._tensors, part) if self._scheme else None

    def _table(self, module: str, num_rows: int) -> Tensor:
        part = Part(module, (num_rows, self._model.hidden_size))
        self._bias([part], has_bias=False)
        if stored := self._quantized(part):
            return stored.widened()
        return self._tensors.view(f"{module}.weight", part.shape).clone()

    def _bias(self, parts: list[Part], has_bias: bool) -> Tensor | None:
        names = [f"{part.module}.bias" for part in parts]
        if has_bias:
            named = zip(names, parts, strict=True)
            return torch.cat([self._tensors.view(n, p.shape[:1])[p.rows] for n, p in named])
        for name in names:
            if name in self._tensors and self._tensors.view(name, None).any():
                raise StartupError(f"{self._tensors.source} holds {name}, but its config has none")
        return None

    def _has(self, module: str) -> bool:
        return f"{module}.weight" in self._tensors or f"{module}.weight_packed" in self._tensors
