"""The one decoder, written against the kernels' interface."""

from collections.abc import Iterator
from dataclasses import dataclass

from gaudi_serve.kernels.interface import (
    Activations,
    Attention,
    AttentionSpec,
    Head,
    Inputs,
    Kernels,
    Operation,
)
from gaudi_serve.messages import Progress
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.tensors import OnProgress, release_freed_memory
from gaudi_serve.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    """Two chains of operations. Each reads the residual stream, and adds its result to it."""

    attend: tuple[Operation, ...]
    feed_forward: tuple[Operation, ...]
    residual_scale: float


def run_layer(kernels: Kernels, layer: Layer, hidden: Activations, inputs: Inputs) -> Activations:
    for chain in (layer.attend, layer.feed_forward):
        update = hidden
        for operation in chain:
            update = operation(update, inputs)
        hidden = kernels.add(hidden, update, layer.residual_scale)
    return hidden


class Decoder:
    """Downloads and loads one rank's share of a model. A call gives the final hidden states."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        on_progress: OnProgress = lambda _: None,
    ) -> None:
        model = checkpoint.architecture
        weights = Weights(checkpoint, rank, num_ranks, on_progress)
        self._kernels = kernels
        self._run_layer = kernels.region(run_layer)

        # The largest tensors come first, while there is the most room for their passing copies.
        table = weights.embedding()
        position_table = weights.position_embedding(checkpoint.positions.limit)
        self._embed = kernels.region(
            kernels.embedding(table, model.embedding_scale, position_table)
        )
        self.head: Head | None = kernels.head(weights.head(table)) if rank == 0 else None
        del table

        builder = _LayerBuilder(checkpoint, kernels, weights, is_shared=num_ranks > 1)
        self._layers = []
        for index in range(model.num_layers):
            self._layers.append(builder.build(index))
            on_progress(Progress("load", index + 1, model.num_layers))
        final_norm = weights.norm(model.names.root + model.names.final_norm)
        self._final_norm = kernels.region(kernels.norm(final_norm))
        release_freed_memory()

        self.attentions = builder.attentions
        kv_size = weights.num_kv_heads * model.head_size
        self.num_cached_values_per_token = 2 * kv_size * model.num_layers

    def __call__(self, inputs: Inputs) -> Activations:
        hidden = self._embed(inputs)
        for layer in self._layers:
            hidden = self._run_layer(self._kernels, layer, hidden, inputs)
        return self._final_norm(hidden, inputs)


@dataclass(frozen=True)
class _SumOverRanks:
    kernels: Kernels

    def __call__(self, x: Activations, inputs: Inputs, /) -> Activations:
        return self.kernels.all_reduce(x)


class _LayerBuilder:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, weights: Weights, is_shared: bool
    ) -> None:
        self._model = checkpoint.architecture
        self._names = checkpoint.architecture.names
        self._rotary = checkpoint.positions.rotary(checkpoint.max_model_len)
        self._kernels = kernels
        self._weights = weights
        self._is_shared = is_shared
        self.attentions: list[Attention] = []

    def build(self, index: int) -> Layer:
        prefix = self._model.layer_prefix(index)
        attend, feed_forward = self._attend(index, prefix), self._feed_forward(index, prefix)
        return Layer(tuple(attend), tuple(feed_forward), self._model.residual_scale)

    def _attend(self, index: int, prefix: str) -> Iterator[Operation]:
        kernels, weights = self._kernels, self._weights
        yield kernels.norm(weights.norm(prefix + self._names.attention_norm))
        yield kernels.linear(weights.qkv(prefix))
        self.attentions.append(kernels.attention(self._attention_spec(index, prefix)))
        yield self.attentions[-1]
        yield kernels.linear(weights.attention_output(prefix))
        yield from self._finish(prefix, self._names.attention_output_norm)

    def _feed_forward(self, index: int, prefix: str) -> Iterator[Operation]:
        kernels, weights, experts = self._kernels, self._weights, self._model.experts
        yield kernels.norm(weights.norm(prefix + self._names.mlp_norm))
        if experts and index in experts.layers:
            yield kernels.experts(weights.experts(prefix, experts))
        else:
            yield from map(kernels.linear, weights.mlp(prefix))
        yield from self._finish(prefix, self._names.mlp_output_norm)

    def _finish(self, prefix: str, norm_name: str | None) -> Iterator[Operation]:
        if self._is_shared:
            yield _SumOverRanks(self._kernels)
        if norm_name:
            yield self._kernels.norm(self._weights.norm(prefix + norm_name))

    def _attention_spec(self, index: int, prefix: str) -> AttentionSpec:
        model, weights = self._model, self._weights
        query_norm, key_norm = (
            weights.norm(prefix + name, model.head_size) if name else None
            for name in (self._names.query_norm, self._names.key_norm)
        )
        scales = model.attention_scales
        return AttentionSpec(
            num_heads=weights.num_heads,
            num_kv_heads=weights.num_kv_heads,
            head_size=model.head_size,
            scale=scales[index] if scales else model.head_size**-0.5,
            rotary=self._rotary,
            query_norm=query_norm,
            key_norm=key_norm,
            window=model.windows[index] if model.windows else None,
            softcap=model.attention_softcap,
            large_scores=model.qkv_bias and self._rotary is not None,
        )
