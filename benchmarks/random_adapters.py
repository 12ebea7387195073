"""Write four random LoRA adapters on every projection, and print the flags that serve them.

python benchmarks/random_adapters.py FOLDER [--model NAME] [--rank 16]
"""

from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_adapters(folder: Path, model: str, rank: int) -> dict[str, str]:
    """Their paths, by name."""
    base = AutoModelForCausalLM.from_pretrained(model)
    paths = {f"adapter{index}": str(folder / f"adapter{index}") for index in range(4)}
    torch.manual_seed(0)
    for path in paths.values():
        config = LoraConfig(
            task_type="CAUSAL_LM",
            target_modules="all-linear",
            r=rank,
            lora_alpha=2,  # weak enough that the model still writes sense
            init_lora_weights=False,
        )
        adapted = get_peft_model(base, config)
        adapted.save_pretrained(path)
        base = adapted.unload()
    return paths


def main(folder: Path, model: str = MODEL, rank: int = 16) -> None:
    paths = write_adapters(folder, model, rank)
    print(*(f"--lora-modules {name}={path}" for name, path in paths.items()))


if __name__ == "__main__":
    typer.run(main)
