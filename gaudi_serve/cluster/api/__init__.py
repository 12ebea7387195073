"""OpenAI's HTTP API over any `Engine`. Nothing here imports Ray.

A request's way: `app` checks its key, `body` reads it, its endpoint (`completions`, `chat` or
`responses`) makes a `Reply`, and `exchange` runs that reply's job and writes the answer.
"""

from gaudi_serve.cluster.api.app import build_api

__all__ = ["build_api"]
