"""Send requests at the same time, so that a running server computes them as one batch."""

import asyncio
import os

from openai import AsyncOpenAI

COUNTRIES = ["France", "Japan", "Kenya", "Peru"]


async def main():
    key = os.getenv("OPENAI_API_KEY", "none")
    async with AsyncOpenAI(base_url="http://127.0.0.1:8000/v1", api_key=key) as client:
        model = (await client.models.list()).data[0].id

        async def ask(question):
            messages = [{"role": "user", "content": question}]
            completion = await client.chat.completions.create(
                model=model, messages=messages, max_tokens=20, temperature=0
            )
            print(question, completion.choices[0].message.content)

        await asyncio.gather(*(ask(f"What is the capital of {name}?") for name in COUNTRIES))


asyncio.run(main())
