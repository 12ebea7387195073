"""Stream a reply from a running server, with OpenAI's client."""

import os

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=os.getenv("OPENAI_API_KEY", "none"))

for chunk in client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Why is the sky blue?"}],
    max_tokens=100,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
