"""All that the decoder needs to know of a model. The defaults are Llama's."""

from dataclasses import dataclass

from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.interface import Activation

# By transformers' names for them.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps each module."""

    root: str = "model."  # before the next four; a checkpoint may leave it out
    embedding: str = "embed_tokens"
    position_embedding: str | None = None  # learnt positions, in place of rotary ones
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"

    # Within a layer. Several projections are listed apart, or as the one module that fuses them.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_output_norm: str | None = None


@dataclass(frozen=True)
class Experts:
    """The mixture of experts that takes the MLP's place in some layers."""

    layers: frozenset[int]
    count: int
    num_chosen: int
    size: int
    renormalize: bool
    module: str = "mlp"  # holds `gate`, the router, and `experts.N`
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    activation: str  # a key of ACTIVATIONS
    tied_head: bool

    names: Names = Names()
    transposed: bool = False  # projections are stored as [inputs, outputs]
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    gated_mlp: bool = True
    experts: Experts | None = None
    layer_norm: bool = False  # centred and with a bias, in place of RMS norm
    norm_offset: float = 0.0  # added to each norm's stored weight
    partial_rotary: bool = False  # whether the family knows `partial_rotary_factor`

    windows: tuple[int | None, ...] | None = None  # by layer
    attention_scales: tuple[float, ...] | None = None  # by layer, in place of head_size ** -0.5
    attention_softcap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            choices = ", ".join(ACTIVATIONS)
            raise StartupError(f"activation {self.activation!r} is not one of {choices}")
        for field, value in vars(self).items():
            if field.startswith("num_") or field.endswith("_size"):
                _require(value > 0, f"{field} is {value}")
        heads = f"{self.num_heads} attention heads cannot share {self.num_kv_heads} KV heads"
        _require(self.num_heads % self.num_kv_heads == 0, heads)
        for window in self.windows or ():
            _require(window is None or window > 0, f"sliding_window is {window}")
        if experts := self.experts:
            chosen = f"each token takes {experts.num_chosen} of {experts.count} experts"
            _require(0 < experts.num_chosen <= experts.count, chosen)

    def check_parallel_size(self, num_ranks: int) -> None:
        """Ranks must divide the heads, and either divide the KV heads or share them evenly."""
        heads, kv_heads = self.num_heads, self.num_kv_heads
        sizes = [
            size
            for size in range(1, heads + 1)
            if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
        ]
        if num_ranks not in sizes:
            raise StartupError(
                f"tensor_parallel_size {num_ranks} does not divide the model's {heads} attention "
                f"heads and {kv_heads} KV heads: choose one of {', '.join(map(str, sizes))}"
            )

    def layer_prefix(self, layer: int) -> str:
        return f"{self.names.root}{self.names.layers}.{layer}."

    def projections(self, layer: int) -> list[str]:
        """The layer's linear modules, apart from any experts."""
        names = self.names
        mlp = () if self.experts and layer in self.experts.layers else (*names.up, names.down)
        return [self.layer_prefix(layer) + n for n in (*names.qkv, names.attention_output, *mlp)]


def _require(is_sound: bool, otherwise: str) -> None:
    if not is_sound:
        raise StartupError(f"the model's config is impossible: {otherwise}")
