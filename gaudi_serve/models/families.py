"""The supported families: each is a function that says how it differs from Llama."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gaudi_serve.errors import StartupError
from gaudi_serve.models.architecture import Architecture, Experts, Names

type Config = Any  # the family's own subclass of transformers' PreTrainedConfig


def llama(config: Config) -> Architecture:
    return replace(_with_attention_bias(config), mlp_bias=config.mlp_bias)


def mistral(config: Config) -> Architecture:
    return replace(_plain(config), windows=_window_everywhere(config))


def ministral(config: Config) -> Architecture:
    return replace(_plain(config), windows=_windows_by_layer_type(config))


def mixtral(config: Config) -> Architecture:
    experts = Experts(
        layers=frozenset(range(config.num_hidden_layers)),
        count=config.num_local_experts,
        num_chosen=config.num_experts_per_tok,
        size=config.intermediate_size,
        renormalize=True,
        module="block_sparse_moe",
        up=("w1", "w3"),
        down="w2",
    )
    return replace(mistral(config), experts=experts)


def qwen2(config: Config) -> Architecture:
    return replace(_plain(config), qkv_bias=True, windows=_windows_by_layer_type(config))


_QWEN3_NAMES = Names(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")


def qwen3(config: Config) -> Architecture:
    windows = _windows_by_layer_type(config)
    return replace(_with_attention_bias(config), names=_QWEN3_NAMES, windows=windows)


def qwen3_moe(config: Config) -> Architecture:
    step = config.decoder_sparse_step
    sparse = frozenset(range(step - 1, config.num_hidden_layers, step))
    experts = Experts(
        layers=sparse - set(config.mlp_only_layers),
        count=config.num_experts,
        num_chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
    )
    return replace(
        _with_attention_bias(config),
        names=_QWEN3_NAMES,
        windows=_window_everywhere(config),
        experts=experts if experts.count else None,
    )


def granite(config: Config) -> Architecture:
    return replace(
        llama(config),
        attention_scales=(config.attention_multiplier,) * config.num_hidden_layers,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def phi3(config: Config) -> Architecture:
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(mistral(config), names=names, partial_rotary=True)


def gemma2(config: Config) -> Architecture:
    names = Names(
        attention_output_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
    )
    return replace(
        _with_attention_bias(config, activation_field="hidden_activation"),
        names=names,
        norm_offset=1.0,
        windows=_windows_by_layer_type(config),
        attention_scales=(config.query_pre_attn_scalar**-0.5,) * config.num_hidden_layers,
        attention_softcap=config.attn_logit_softcapping,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def gpt2(config: Config) -> Architecture:
    names = Names(
        root="transformer.",
        embedding="wte",
        position_embedding="wpe",
        layers="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    head_size = config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    by_depth = config.scale_attn_by_inverse_layer_idx
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        num_layers=config.n_layer,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_size=head_size,
        norm_eps=config.layer_norm_epsilon,
        activation=config.activation_function,
        tied_head=config.tie_word_embeddings,
        names=names,
        transposed=True,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        gated_mlp=False,
        layer_norm=True,
        attention_scales=tuple(scale / (i + 1 if by_depth else 1) for i in range(config.n_layer)),
    )


# By `model_type`, which is also each function's name.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    family.__name__: family
    for family in (
        gemma2,
        gpt2,
        granite,
        llama,
        ministral,
        mistral,
        mixtral,
        phi3,
        qwen2,
        qwen3,
        qwen3_moe,
    )
}

# Any family's config may carry these, and each would make it another computation.
REFUSED_FIELDS = (
    "add_cross_attention",
    "per_layer_config",
    "rope_interleaved",
    "use_bidirectional_attention",
)


def check_supported(fields: dict[str, Any]) -> None:
    """Judge config.json before transformers sees it."""
    family, classes = fields.get("model_type"), fields.get("architectures") or []
    if family not in FAMILIES:
        raise StartupError(
            f"the architecture {' '.join([*classes, f'(model_type {family!r})'])} is not "
            f"supported, and a repository's code is never run. These work: {', '.join(FAMILIES)}"
        )
    # A class of the repository's own may keep its parent's model_type, and compute otherwise.
    stem = family.replace("_", "")
    for name in classes:
        if not re.fullmatch(f"{stem}(ForCausalLM|LMHeadModel)", name, re.IGNORECASE):
            raise StartupError(f"{name} is not supported: only {family}'s causal language model is")
    for field in REFUSED_FIELDS:
        if fields.get(field):
            raise StartupError(f"the config sets {field}, and only models without it are supported")
    if fields.get("is_causal") is False:
        raise StartupError("the config turns is_causal off, and only causal models are supported")


def _plain(config: Config, activation_field: str = "hidden_act") -> Architecture:
    num_heads = config.num_attention_heads
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
        norm_eps=config.rms_norm_eps,
        activation=getattr(config, activation_field),
        tied_head=config.tie_word_embeddings,
    )


def _with_attention_bias(config: Config, activation_field: str = "hidden_act") -> Architecture:
    bias = config.attention_bias
    return replace(_plain(config, activation_field), qkv_bias=bias, attention_output_bias=bias)


def _window_everywhere(config: Config) -> tuple[int | None, ...]:
    return (config.sliding_window,) * config.num_hidden_layers


def _windows_by_layer_type(config: Config) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    if unknown := set(config.layer_types) - windows.keys():
        raise StartupError(f"layer type {min(unknown)!r} is not one of {', '.join(windows)}")
    return tuple(windows[kind] for kind in config.layer_types)
