"""What is read from configs and tokenizers."""

import shutil

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from gaudi_serve.config.model import ModelSettings
from gaudi_serve.errors import StartupError
from tests.support.checkpoints import (
    CHAT_TEMPLATE,
    edit_json,
    edited_tensors,
    save_adapter,
    save_checkpoint,
)
from tests.support.loading import linear_weights, load, open_checkpoint
from tests.support.model_cases import LONG_ROPE


@pytest.mark.parametrize(
    ("generation", "expected"),
    [([7, 2, 9], (7, 2, 9)), (0, (0, 2)), (None, (5, 2)), ([7, 10**6, -1], (7, 2))],
)
def test_end_tokens_are_the_generation_configs_and_the_tokenizers(folder, generation, expected):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=generation)
    assert open_checkpoint(folder).end_token_ids == expected


def test_generation_config_is_optional(folder):
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6)
    assert open_checkpoint(folder).generation_config.temperature == 0.6
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).generation_config.temperature is None


def test_chat_template_is_read_from_either_place(folder):
    assert open_checkpoint(folder).tokenizer.chat_template == CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template="inline")
    assert open_checkpoint(folder).tokenizer.chat_template == "inline"


def test_saved_truncation_and_padding_do_not_touch_prompts(folder):
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = ["Hi", "Once upon a time " * 20]
    expected = [saved.encode(text).ids for text in texts]
    saved.enable_truncation(8)
    saved.enable_padding(length=8)
    saved.save(str(folder / "tokenizer.json"))
    tokenizer = open_checkpoint(folder).tokenizer
    assert [tokenizer.backend_tokenizer.encode(text).ids for text in texts] == expected
    assert [tokenizer.encode(text) for text in texts] == expected


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizer_equals_transformers(name):
    ours, theirs = open_checkpoint(name).tokenizer, AutoTokenizer.from_pretrained(name)
    text = "Grüße, 世界!  12345\n<|endoftext|><|im_start|>"
    assert (ours.encode(text), ours.chat_template) == (theirs.encode(text), theirs.chat_template)


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "default"}, 512),
        ({"rope_type": "dynamic", "factor": 2.0}, 512),
        ({"rope_type": "linear", "factor": 2.0}, 1024),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, 2048),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, 512),
    ],
)
def test_length_limit_follows_the_scaling(folder, rope, limit):
    edit_json(folder / "config.json", rope_parameters=rope)
    assert open_checkpoint(folder).max_model_len == limit
    with pytest.raises(StartupError, match=f"is {limit + 1}, but .* at most {limit} tokens"):
        open_checkpoint(folder, max_model_len=limit + 1)


@pytest.mark.parametrize(("length", "start", "num_rows"), [(32, None, 32), (33, 32, 65)])
def test_long_factors_exist_only_if_a_request_can_reach_them(tmp_path, length, start, num_rows):
    save_checkpoint(tmp_path, "phi3", **LONG_ROPE)
    checkpoint = open_checkpoint(tmp_path, max_model_len=length)
    assert checkpoint.long_context_start == start
    assert len(checkpoint.positions.rotary(length).cos) == num_rows


def test_fingerprint_follows_the_content_and_not_the_path(folder, tmp_path):
    original = open_checkpoint(folder).fingerprint
    assert open_checkpoint(shutil.copytree(folder, tmp_path / "copy")).fingerprint == original
    adapters = [save_adapter(tmp_path / str(seed), folder, seed=seed) for seed in (0, 1)]
    others = [
        open_checkpoint(save_checkpoint(tmp_path / "retrained", seed=1)),
        open_checkpoint(folder, quantization="int8"),
        open_checkpoint(folder, max_model_len=100),
        *(open_checkpoint(folder, lora_modules=[f"a={path}"]) for path in adapters),
    ]
    assert len({original, *(other.fingerprint for other in others)}) == 1 + len(others)


def test_adapters_have_one_order_however_they_are_written():
    forms = [["b=y", "a=x=1"], {"b": "y", "a": "x=1"}, {"a": "x=1", "b": "y"}]
    for form in forms:
        settings = ModelSettings.parse({"model": "m", "lora_modules": form})
        assert list(settings.lora_modules.items()) == [("a", "x=1"), ("b", "y")]


def test_a_tied_head_shares_its_tensor_even_if_stored(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with edited_tensors(folder / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    kernels = load(open_checkpoint(folder))
    assert kernels.head.call_args.args[0].weight is kernels.embedding.call_args.args[0]


@pytest.mark.parametrize(("kind", "dtype"), [("int8", torch.int8), ("fp8", torch.float8_e4m3fn)])
def test_quantising_gives_kernels_8_bits_and_survives_a_row_of_zeros(folder, kind, dtype):
    with edited_tensors(folder / "model.safetensors") as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"][0] = 0
    weights = linear_weights(load(open_checkpoint(folder, quantization=kind)))
    assert {w.weight.dtype for w in weights} == {dtype}
    assert not (weights[0].weight[0].float() * weights[0].scales[0]).any()


def test_loaded_weights_outlive_their_file(folder):
    kernels = load(open_checkpoint(folder))
    tensors = [kernels.embedding.call_args.args[0], kernels.head.call_args.args[0].weight]
    tensors += [w.weight for w in linear_weights(kernels)]
    tensors += [call.args[0].weight for call in kernels.norm.call_args_list]
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert all(tensor.any() for tensor in tensors)
