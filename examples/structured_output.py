"""Get a reply that is sure to fit a pydantic model, from a running server."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Review(BaseModel):
    sentiment: Literal["positive", "neutral", "negative"]
    would_return: bool


client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=os.getenv("OPENAI_API_KEY", "none"))

completion = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Classify this review: Lovely soup. We will be back!"}],
    response_format=Review,
    temperature=0,
)
print(repr(completion.choices[0].message.parsed))
