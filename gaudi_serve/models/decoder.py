"""The one decoder, written against the kernels' interface."""

from dataclasses import dataclass

from gaudi_serve.kernels.interface import (
    Activations,
    Attention,
    AttentionSpec,
    HeadWeights,
    Inputs,
    Kernels,
    Operation,
)
from gaudi_serve.messages import Progress
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.tensors import OnProgress
from gaudi_serve.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    attend: tuple[Operation, ...]
    feed_forward: tuple[Operation, ...]
    residual_scale: float


def run_layer(kernels: Kernels, layer: Layer, hidden: Activations, inputs: Inputs) -> Activations:
    for branch in (layer.attend, layer.feed_forward):
        update = hidden
        for operation in branch:
            update = operation(update, inputs)
        hidden = kernels.add(hidden, update, layer.residual_scale)
    return hidden


class Decoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        *,
        rank: int = 0,
        num_ranks: int = 1,
        on_progress: OnProgress = lambda _: None,
    ) -> None:
        a, w = checkpoint.architecture, Weights(checkpoint, on_progress)
        self._kernels, self._run_layer = kernels, kernels.region(run_layer)
        table = w.table("model.embed_tokens", a.vocab_size)
        self._embed = kernels.embedding(table)
        self.head = kernels.head(
            HeadWeights(table if a.tied_head else w.table("lm_head", a.vocab_size))
        )
        rotary = checkpoint.positions.rotary(checkpoint.max_model_len)
        spec = AttentionSpec(a.num_heads, a.num_kv_heads, a.head_size, a.head_size**-0.5, rotary)
        q, kv = a.num_heads * a.head_size, a.num_kv_heads * a.head_size
        self.attentions: list[Attention] = []
        self._layers = []
        for i in range(a.num_layers):
            p, n = f"model.layers.{i}.", a.names
            self.attentions.append(kernels.attention(spec))
            attend = (
                kernels.norm(w.norm(p + n.attention_norm)),
                kernels.linear(
                    w.linear([p + m for m in n.qkv], [q, kv, kv], a.hidden_size, a.qkv_bias)
                ),
                self.attentions[-1],
                kernels.linear(w.linear([p + n.attention_output], [a.hidden_size], q, a.qkv_bias)),
            )
            feed_forward = (
                kernels.norm(w.norm(p + n.mlp_norm)),
                kernels.linear(
                    w.linear(
                        [p + m for m in n.up],
                        [a.mlp_size] * 2,
                        a.hidden_size,
                        a.mlp_bias,
                        activation="silu",
                        gated=True,
                    )
                ),
                kernels.linear(w.linear([p + n.down], [a.hidden_size], a.mlp_size, a.mlp_bias)),
            )
            self._layers.append(Layer(attend, feed_forward, a.residual_scale))
            on_progress(Progress("load", i + 1, a.num_layers))
        self._final_norm = kernels.norm(w.norm("model.norm"))
        self.num_cached_values_per_token = 2 * kv * a.num_layers

    def __call__(self, inputs: Inputs) -> Activations:
        hidden = self._embed(inputs)
        for layer in self._layers:
            hidden = self._run_layer(self._kernels, layer, hidden, inputs)
        return self._final_norm(hidden, inputs)
