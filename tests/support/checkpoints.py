"""Tiny random checkpoints, built and saved by transformers."""

import copy
import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 320
END_TOKEN_ID = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "The system tells the user and the assistant that the quick brown fox jumps over the lazy "
    "dog. Hello world! Once upon a time there was a little model that counted one, two, three."
)

SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "pad_token_id": None,
    "eos_token_id": END_TOKEN_ID,
}
LLAMA_SIZES = {"intermediate_size": 96, "num_key_value_heads": 2}
FAMILY_SIZES = {
    "gpt2": {},
    "gemma2": LLAMA_SIZES | {"head_dim": 16, "query_pre_attn_scalar": 24},
    "qwen3": LLAMA_SIZES | {"head_dim": 32},
    "mixtral": LLAMA_SIZES | {"num_local_experts": 4},
    "qwen3_moe": LLAMA_SIZES
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}


def save_checkpoint(folder, family="llama", *, seed=0, **config) -> Path:
    """Save a float32 model and its tokenizer. `config` overrides the fields of config.json."""
    build_model(family, seed=seed, **config).save_pretrained(folder)
    build_tokenizer().save_pretrained(folder)
    return Path(folder)


def build_model(family="llama", *, seed=0, **config):
    fields = SIZES | FAMILY_SIZES.get(family, LLAMA_SIZES) | copy.deepcopy(config)
    config = AutoConfig.for_model(family, **fields)
    # Only eager attention applies Gemma 2's soft cap.
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:  # large enough that attention is sharp, and the context matters
            parameter.data = 1.5 * noise / parameter.shape[-1] ** 0.5
        else:  # ones and zeros would hide a norm or a bias that is not applied
            parameter.data = 0.2 * noise + (0 if name.endswith("bias") else parameter.data)
    return model


@cache
def build_tokenizer():
    """Byte-level BPE, so that it spells any text. It has exactly VOCAB_SIZE tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )


def load_reference(model, dtype=torch.float32):
    """transformers' own model, from a folder or by its name on the Hub."""
    return AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


@torch.inference_mode()
def reference_logits(reference, token_ids):
    """[tokens, vocabulary]"""
    return reference(torch.tensor([token_ids])).logits[0].float()


def reference_greedy(reference, prompt, num_tokens):
    """The next tokens, past any end token. With no cache, which LongRoPE would make stale."""
    token_ids = list(prompt)
    for _ in range(num_tokens):
        token_ids.append(int(reference_logits(reference, token_ids)[-1].argmax()))
    return token_ids[len(prompt) :]


def edit_json(path, **fields):
    """Set fields of a JSON file. The value ... removes one."""
    content = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


@contextmanager
def edited_tensors(path):
    """Yields the file's tensors as a dict, and saves what becomes of it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt"})


def save_adapter(folder, base, *, seed=0, **config) -> Path:
    """Save a random LoRA adapter for the checkpoint `base`. `config` goes to PEFT's LoraConfig."""
    from peft import LoraConfig, get_peft_model

    fields = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = get_peft_model(load_reference(base), LoraConfig(task_type="CAUSAL_LM", **fields))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.data = 0.4 * noise / parameter.shape[-1] ** 0.5
    model.save_pretrained(folder)
    return Path(folder)


def load_adapted_reference(base, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(load_reference(base), adapter)
