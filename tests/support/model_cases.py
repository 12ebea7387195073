"""Every family and variation as a tiny checkpoint, each with the model that it must equal.

To check a device, call `check_case(CASES[name](tmp_path), DeviceType)` from device_check.
"""

import shutil
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from gaudi_serve.config.model import ModelSettings
from tests.support import quantized
from tests.support.checkpoints import (
    build_model,
    edit_json,
    edited_tensors,
    load_adapted_reference,
    load_reference,
    save_adapter,
    save_checkpoint,
)
from tests.support.quantized import CHANNEL, FP8, INT8, TENSOR


class Case(NamedTuple):
    settings: ModelSettings
    reference: object
    adapted_references: tuple = ()  # in the order of the adapters' names


def plain(folder, family="llama", **config):
    save_checkpoint(folder, family, **config)
    return _as_saved(folder)


def _as_saved(folder):
    return Case(ModelSettings(model=str(folder)), load_reference(folder))


def rope(folder, **parameters):
    return plain(folder, rope_parameters={"rope_theta": 1000.0, **parameters})


def old_spelling(folder, family, config, **old_fields):
    save_checkpoint(folder, family, **config)
    edit_json(folder / "config.json", rope_parameters=..., layer_types=..., **old_fields)
    return _as_saved(folder)


def long_rope(pairs):
    short, long = ([1 + step * i for i in range(pairs)] for step in (0.1, 1.5))
    return {"short_factor": short, "long_factor": long}


LONG_ROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 1000.0, **long_rope(8)},
}


def shards_among_strays(folder):
    save_checkpoint(folder, seed=1)  # its model.safetensors stays behind
    model = build_model().to(torch.bfloat16)
    model.save_pretrained(folder / "sharded", max_shard_size="40KB")
    reference = load_reference(folder / "sharded")
    shutil.copytree(folder / "sharded", folder, dirs_exist_ok=True)
    save_file({"model.norm.weight": torch.zeros(64)}, folder / "consolidated.safetensors")
    (folder / "pytorch_model.bin").write_text("never opened")
    with edited_tensors(min(folder.glob("model-*"))) as tensors:
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.zeros(8)
        tensors.setdefault("model.norm.weight", torch.zeros(64))  # the index says another shard
    return Case(ModelSettings(model=str(folder)), reference)


def tied_but_stored(folder):
    save_checkpoint(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    return _as_saved(folder)


def tied_without_embedding(folder):
    case = plain(folder, tie_word_embeddings=True)
    with edited_tensors(folder / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    return case


def stacked_experts(folder, family):
    save_checkpoint(folder, family)
    build_model(family).save_pretrained(folder, save_original_format=False)
    return _as_saved(folder)


def stored_in_8_bits(folder, storage, dtype, block, family="llama", only=None, **config):
    applies = only or quantized.is_projection
    model, widened = (save_checkpoint(folder / name, family, **config) for name in ("8", "32"))
    quantized.quantize_in_place(model, storage, dtype, block, applies)
    quantized.dequantize_in_place(widened, dtype, block, applies)
    return Case(ModelSettings(model=str(model)), load_reference(widened))


def stacked_fp8_experts(folder):
    case = stored_in_8_bits(folder, "fp8", FP8, (16, 32), "qwen3_moe")
    with edited_tensors(folder / "8" / "model.safetensors") as tensors:
        for layer, suffix in product(range(2), ("", "_scale_inv")):
            module = f"model.layers.{layer}.mlp.experts"
            gate, up, down = (
                torch.stack([tensors.pop(f"{module}.{i}.{n}.weight{suffix}") for i in range(6)])
                for n in ("gate_proj", "up_proj", "down_proj")
            )
            tensors[f"{module}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
            tensors[f"{module}.down_proj{suffix}"] = down
    return case


def quantized_at_load(folder, kind, family="llama", **config):
    model, widened = (save_checkpoint(folder / name, family, **config) for name in ("8", "32"))
    quantized.dequantize_in_place(widened, {"int8": INT8, "fp8": FP8}[kind], CHANNEL)
    return Case(ModelSettings(model=str(model), quantization=kind), load_reference(widened))


def adapted(folder, *adapters, base=plain):
    case = base(folder / "base")
    weights = case.reference.name_or_path
    paths = {
        f"adapter{i}": str(save_adapter(folder / f"adapter{i}", weights, seed=i, **config))
        for i, config in enumerate(adapters)
    }
    return case._replace(
        settings=case.settings.model_copy(update={"lora_modules": paths}),
        adapted_references=tuple(load_adapted_reference(weights, p) for p in paths.values()),
    )


def _with(make, *arguments, **options):
    return lambda folder: make(folder, *arguments, **options)


ODD_SIZES = {
    "hidden_size": 54,
    "intermediate_size": 75,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "vocab_size": 331,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
UNEVEN_RANKS = {
    "use_rslora": True,
    "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj"],
    "rank_pattern": {"v_proj": 7, "layers.1.mlp.up_proj": 2},
    "alpha_pattern": {r"layers\.0\..*_proj": 3},
}
ONE_LAYER = {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1], "r": 9}
ATTENTION_ONLY = {"target_modules": r".*\.self_attn\.[kv]_proj", "r": 3}

FAMILIES = {
    "llama": plain,
    "mistral": _with(plain, "mistral", sliding_window=9, head_dim=32),
    "ministral": _with(
        plain, "ministral", sliding_window=9, head_dim=16,
        layer_types=["full_attention", "sliding_attention"],
    ),
    "mixtral": _with(plain, "mixtral"),
    "qwen2": _with(plain, "qwen2", max_window_layers=1, **WINDOW),
    "qwen3": _with(plain, "qwen3", attention_bias=True, tie_word_embeddings=True),
    "qwen3_moe": _with(plain, "qwen3_moe", mlp_only_layers=[0], **WINDOW),
    "granite": _with(
        plain, "granite", embedding_multiplier=3.0, residual_multiplier=0.4,
        attention_multiplier=0.15, logits_scaling=0.7, **BIASES,
    ),
    "phi3": _with(plain, "phi3", sliding_window=20, partial_rotary_factor=0.5),
    "gemma2": _with(
        plain, "gemma2", sliding_window=9, attn_logit_softcapping=2.0, final_logit_softcapping=3.0
    ),
    "gpt2": _with(plain, "gpt2"),
}  # fmt: skip

VARIATIONS = {
    "llama2": _with(plain, num_key_value_heads=4),
    "biases_and_head_size": _with(plain, head_dim=24, **BIASES),
    "odd_sizes": _with(plain, **ODD_SIZES),
    "odd_experts": _with(
        plain, "qwen3_moe", norm_topk_prob=True, decoder_sparse_step=2, moe_intermediate_size=21,
        **ODD_SIZES,
    ),
    "gpt2_scales": _with(
        plain, "gpt2", n_inner=80, scale_attn_by_inverse_layer_idx=True, tie_word_embeddings=False
    ),
    "linear_rope": _with(rope, rope_type="linear", factor=4.0),
    "dynamic_rope": _with(rope, rope_type="dynamic", factor=4.0),
    "llama3_rope": _with(
        rope, rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
        original_max_position_embeddings=64,
    ),
    "yarn": _with(rope, rope_type="yarn", factor=8.0, original_max_position_embeddings=64),
    "long_rope": _with(plain, "phi3", **LONG_ROPE),
    "old_long_rope": _with(
        old_spelling, "phi3", {"original_max_position_embeddings": 32}, rope_theta=500.0,
        partial_rotary_factor=0.75, rope_scaling={"type": "longrope", **long_rope(6)},
    ),
    "old_yarn_and_windows": _with(
        old_spelling, "qwen2", {}, rope_theta=500.0, max_window_layers=1, **WINDOW,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    ),
    "shards_among_strays": shards_among_strays,
    "tied_but_stored": tied_but_stored,
    "tied_without_embedding": tied_without_embedding,
    "stacked_experts": _with(stacked_experts, "mixtral"),
}  # fmt: skip

QUANTIZED = {
    "int8_channels": _with(stored_in_8_bits, "int-quantized", INT8, CHANNEL, **BIASES),
    "int8_packed_groups": _with(stored_in_8_bits, "pack-quantized", INT8, (1, 32), "phi3"),
    "int8_packed_odd": _with(stored_in_8_bits, "pack-quantized", INT8, CHANNEL, **ODD_SIZES),
    "fp8_experts": _with(stored_in_8_bits, "float-quantized", FP8, CHANNEL, "mixtral"),
    "fp8_tensors": _with(stored_in_8_bits, "fp8", FP8, TENSOR),
    "fp8_blocks": _with(stored_in_8_bits, "fp8", FP8, (32, 32), "qwen3_moe"),
    "fp8_ragged_blocks": _with(stored_in_8_bits, "float-quantized", FP8, (24, 40)),
    "fp8_some_modules": _with(
        stored_in_8_bits, "float-quantized", FP8, TENSOR,
        only=lambda name: any(part in name for part in ("k_proj", "down_proj", "lm_head")),
    ),
    "fp8_stacked_experts": stacked_fp8_experts,
    "int8_at_load": _with(quantized_at_load, "int8"),
    "fp8_at_load": _with(quantized_at_load, "fp8", "qwen2"),
}  # fmt: skip

ADAPTED = {
    "one_adapter": _with(adapted, {}),
    "mixed_adapters": _with(adapted, UNEVEN_RANKS, ONE_LAYER, {}),
    "adapters_on_fused_modules": _with(adapted, {}, {"r": 2}, base=FAMILIES["phi3"]),
    "adapter_on_gpt2": _with(adapted, {"fan_in_fan_out": True}, base=FAMILIES["gpt2"]),
    "adapter_beside_experts": _with(adapted, ATTENTION_ONLY, base=FAMILIES["mixtral"]),
    "adapter_on_int8": _with(adapted, {}, base=partial(quantized_at_load, kind="int8")),
}  # fmt: skip

CASES = FAMILIES | VARIATIONS | QUANTIZED | ADAPTED
