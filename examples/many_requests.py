"""Send requests at the same time, so that a running server computes them as one batch."""

import asyncio
import os

from openai import AsyncOpenAI

COUNTRIES = ["France", "Japan", "Kenya", "Peru"]


async def main():
    key = os.getenv("OPENAI_API_KEY", "none")
    async with AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key=key) as client:
        model = (await client.models.list()).data[0].id

        async def complete(prompt):
            completion = await client.completions.create(
                model=model, prompt=prompt, max_tokens=12, temperature=0, stop="."
            )
            print(f"{prompt}{completion.choices[0].text}")

        await asyncio.gather(*(complete(f"The capital of {name} is") for name in COUNTRIES))


asyncio.run(main())
