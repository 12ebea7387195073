"""What 8-bit weights cost in perplexity, measured through the engine's own prompt logprobs.

    python benchmarks/perplexity.py [--model NAME] [--text FILE] [--num-windows 16]

The default text is the language reference that comes with Python, so nothing is downloaded.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import typer

from gaudi_serve import Pipeline, SamplingParams

WINDOW = 512
VARIANTS = {
    "bfloat16": {},
    "int8": {"quantization": "int8"},
    "fp8": {"quantization": "fp8"},
    "fp8 KV cache": {"kv_cache_dtype": "fp8"},
}


def perplexity(pipeline: Pipeline, passages: list[str]) -> float:
    params = SamplingParams(
        max_tokens=0, prompt_logprobs=0, truncate_prompt_tokens=WINDOW, truncation_side="right"
    )
    results = pipeline.generate(passages, params)
    return math.exp(-fmean(token.logprob for one in results for token in one.prompt_logprobs))


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: Path | None = None,
    num_windows: int = 16,
    device: str = "auto",
) -> None:
    content = text.read_text() if text else "\n".join(topics.values())
    starts = (len(content) * index // num_windows for index in range(num_windows))
    passages = [content[start : start + 8 * WINDOW] for start in starts]
    baseline = None
    for name, settings in VARIANTS.items():
        with Pipeline(model, device=device, max_model_len=2 * WINDOW, **settings) as pipeline:
            value = perplexity(pipeline, passages)
        baseline = baseline or value
        print(f"{name:14}{value:8.3f}{value / baseline - 1:+8.1%}", flush=True)


if __name__ == "__main__":
    typer.run(main)
