"""Write a random bfloat16 checkpoint in the shape of a known model, with SmolLM2's tokenizer.

    python benchmarks/random_checkpoint.py FOLDER [--shape 8b]

Its text is noise, but any server reads and computes as much as for a trained model of its size.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def llama(features: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict:
    return {
        "model_type": "llama",
        "hidden_size": features,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "135m": llama(576, 1536, 30, 9, 3),  # SmolLM2
    "1b": llama(2048, 8192, 16, 32, 8),  # Llama 3.2
    # The same number of weights, of which a token needs a quarter of each MLP's.
    "1b-experts": llama(2048, 1024, 16, 32, 8)
    | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "8b": llama(4096, 14336, 32, 32, 8)  # Llama 3.1
    | {"vocab_size": 128256, "tie_word_embeddings": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    config = AutoConfig.for_model(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **{"vocab_size": len(tokenizer)} | SHAPES[arguments.shape],
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(arguments.folder, max_shard_size="1GB")
    tokenizer.save_pretrained(arguments.folder)
    print(f"{model.num_parameters():,} parameters in {arguments.folder}")


if __name__ == "__main__":
    main()
