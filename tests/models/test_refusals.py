"""A model that cannot be served exactly is refused at start, by name."""

import json
import shutil

import pytest
import torch

from gaudi_serve.errors import StartupError
from tests.support import quantized
from tests.support.checkpoints import build_model, edit_json, edited_tensors, save_adapter
from tests.support.loading import load, open_checkpoint
from tests.support.quantized import CHANNEL, INT8

QUERY = "model.layers.1.self_attn.q_proj"
LORA_A = f"base_model.model.{QUERY}.lora_A.weight"


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught:
        load(open_checkpoint(model, **settings))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def compressed(storage="int-quantized", weights=None, **fields):
    scheme = quantized.describe(storage, INT8, CHANNEL, **weights or {})
    return {"quantization_config": scheme | fields}


def put(tensors, changes):
    for name, tensor in changes.items():
        tensors[name] = tensor
        if tensor is None:
            del tensors[name]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"model_type": "olmo", "architectures": ["OlmoForCausalLM"]},
            ["OlmoForCausalLM", "qwen3"],
        ),
        ({"model_type": ..., "architectures": ...}, ["model_type None", "llama"]),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification"]),
        ({"architectures": ["MyLlamaForCausalLM"]}, ["MyLlamaForCausalLM"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["'spiral'", "yarn"]),
        ({"rope_parameters": ..., "rope_scaling": {"type": "mrope"}}, ["'mrope'", "yarn"]),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, ["low_freq_factor"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_interleaved": True}, ["rope_interleaved"]),
        ({"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        ({"is_causal": False}, ["is_causal"]),
        ({"hidden_act": "gelu"}, ["'gelu'", "gelu_pytorch_tanh"]),
        ({"hidden_size": "wide"}, ["config.json", "hidden_size"]),
        ({"num_key_value_heads": 3}, ["4 attention heads", "3 KV heads"]),
        ({"num_hidden_layers": 0}, ["num_layers is 0"]),
        ({"num_hidden_layers": 3}, ["lacks", "model.layers.2."]),
        ({"attention_bias": True}, ["lacks", "q_proj.bias"]),
        ({"vocab_size": 300}, ["embed_tokens", "[320, 64]", "[300, 64]"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["'awq'", "compressed-tensors or fp8"]),
        ({"quantization_config": {"load_in_4bit": True}}, ["load_in_4bit"]),
        (compressed("pack-quantized", {"num_bits": 4}), ["num_bits=4", "8-bit"]),
        (compressed(weights={"symmetric": False}), ["symmetric=False"]),
        (compressed(weights={"actorder": "group"}), ["actorder='group'"]),
        (compressed("mxfp8-quantized"), ["'mxfp8-quantized'"]),
        (compressed(transform_config={"config_groups": {}}), ["transform_config"]),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), ["sparse-24-bitmask"]),
    ],
)
def test_config(folder, fields, words):
    edit_json(folder / "config.json", **fields)
    message = refusal(folder)
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{QUERY}.weight": None}, f"lacks the tensor {QUERY}.weight"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({f"{QUERY}.weight": torch.ones(64, 63)}, "[64, 63], but the config calls for [64, 64]"),
        ({f"{QUERY}.weight": torch.ones(64, 64, dtype=INT8)}, "is torch.int8"),
        ({f"{QUERY}.bias": torch.ones(64)}, f"holds {QUERY}.bias"),
        ({"lm_head.bias": torch.ones(320)}, "holds lm_head.bias"),
    ],
)
def test_tensor(folder, changes, words):
    with edited_tensors(folder / "model.safetensors") as tensors:
        put(tensors, changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{QUERY}.weight_scale": None}, f"lacks the tensor {QUERY}.weight_scale"),
        ({f"{QUERY}.weight_scale": torch.ones(64, 3)}, "weight_scale has shape [64, 3]"),
        ({f"{QUERY}.weight": torch.ones(64, 64)}, "has scales, but its weight is torch.float32"),
        ({f"{QUERY}.weight_g_idx": torch.arange(64)}, "weight_g_idx"),
    ],
)
def test_quantised_tensor(folder, changes, words):
    quantized.quantize_in_place(folder, "int-quantized", INT8, CHANNEL)
    with edited_tensors(folder / "model.safetensors") as tensors:
        put(tensors, changes)
    assert words in refusal(folder)


def test_quantising_twice(folder):
    quantized.quantize_in_place(folder, "int-quantized", INT8, CHANNEL)
    load(open_checkpoint(folder, quantization="int8"))
    assert "already int8" in refusal(folder, quantization="fp8")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("length", [0, 20, -2])
def test_truncated_file(folder, name, length):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    assert name in refusal(folder)


def test_missing_or_misplaced_shard(folder):
    (folder / "model.safetensors").unlink()
    build_model().save_pretrained(folder, max_shard_size="100KB")
    shard = max(folder.glob("model-*"))
    shard.unlink()
    assert f"has no {shard.name}" in refusal(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    assert "'../other.safetensors'" in refusal(folder)


def test_pickled_weights_are_not_loaded(folder):
    (folder / "model.safetensors").unlink()
    torch.save(build_model().state_dict(), folder / "pytorch_model.bin")
    assert "Pickled weights are never loaded" in refusal(folder)


def test_a_repositorys_own_code_is_not_run(folder):
    marker = folder / "ran"
    (folder / "own.py").write_text(f"open({json.dumps(str(marker))}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokens"]})
    assert open_checkpoint(folder).tokenizer.encode("Hello")
    edit_json(folder / "config.json", model_type="own")
    assert "code is never run" in refusal(folder)
    assert not marker.exists()


def test_missing_things(folder, tmp_path):
    assert "neither a folder nor a repository" in refusal(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    assert "no revision 'v2'" in refusal(folder, revision="v2")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        open_checkpoint(folder).tokenizer.encode("Hello")


def test_parallel_size(folder):
    with pytest.raises(StartupError, match=r"size 3 does not divide .* one of 1, 2, 4$"):
        load(open_checkpoint(folder), num_ranks=3)


@pytest.fixture(scope="module")
def saved_adapter(tiny_llama, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama)


@pytest.fixture
def adapter(saved_adapter, tmp_path):
    return shutil.copytree(saved_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"bias": "all"}, "bias='all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_future_variant": True}, "a_future_variant"),
        ({"target_modules": ["q_proj"]}, "which would not be applied"),
        ({"target_modules": ["c_attn"]}, "of which the model has none"),
        ({"r": 8}, "[4, 64], but the config calls for [8, 64]"),
        ({"r": 0}, "the rank 0"),
        ({"lora_alpha": "high"}, "adapter_config.json"),
    ],
)
def test_adapter_config(tiny_llama, adapter, fields, words):
    edit_json(adapter / "adapter_config.json", **fields)
    assert words in refusal(tiny_llama, lora_modules=[f"a={adapter}"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({LORA_A: None}, f"adapter 'a' lacks the tensor {LORA_A}"),
        ({LORA_A: torch.full((4, 64), torch.nan)}, f"non-finite weights for {QUERY}"),
        ({"base_model.model.lm_head.lora_A.weight": torch.ones(4, 64)}, "lm_head.lora_A"),
        ({LORA_A.replace(".1.", ".2."): torch.ones(4, 64)}, "layers.2.self_attn"),
    ],
)
def test_adapter_tensor(tiny_llama, adapter, changes, words):
    with edited_tensors(adapter / "adapter_model.safetensors") as tensors:
        put(tensors, changes)
    assert words in refusal(tiny_llama, lora_modules=[f"a={adapter}"])


def test_adapter_settings_and_files(tiny_llama, adapter):
    assert "NAME=PATH" in refusal(tiny_llama, lora_modules=[str(adapter)])
    assert "two adapters are named 'a'" in refusal(tiny_llama, lora_modules=["a=x", "a=y"])
    assert "no adapter_config.json" in refusal(tiny_llama, lora_modules=[f"a={tiny_llama}"])
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "Pickled" in refusal(tiny_llama, lora_modules=[f"a={adapter}"])
