"""Generate in this process, with no server:  python examples/offline.py [MODEL]"""

import sys

from gaudi_serve import Pipeline, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "Water boils at"]
params = SamplingParams(max_tokens=24, temperature=0)

with Pipeline(model) as pipeline:
    for prompt, result in zip(prompts, pipeline.generate(prompts, params), strict=True):
        print(f"{prompt}{result.text}")

    [reply] = pipeline.chat([{"role": "user", "content": "Name three colours."}], params)
    print(reply.text)
