"""All that the decoder needs to know of a model. The defaults are Llama's."""

from dataclasses import dataclass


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
    activation: str  # by transformers' name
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
