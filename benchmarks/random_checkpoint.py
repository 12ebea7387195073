"""Write a random bfloat16 checkpoint of about a billion parameters, with SmolLM2's tokenizer.

    python benchmarks/random_checkpoint.py FOLDER [--experts]

Its text is noise, but any server reads and computes as much as for a trained model of its size.
"""

from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_3_2_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
# The same number of weights, of which a token needs a quarter of each MLP's.
MIXTURE = {"intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 2}


def main(
    folder: Path,
    experts: Annotated[bool, typer.Option(help="A Mixtral in place of a Llama.")] = False,
) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(
        "mixtral" if experts else "llama",
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **LLAMA_3_2_1B | (MIXTURE if experts else {}),
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer.save_pretrained(folder)
    print(f"{model.num_parameters():,} parameters in {folder}")


if __name__ == "__main__":
    typer.run(main)
