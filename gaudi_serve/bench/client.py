"""Sends one request to an OpenAI server, and times its reply."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from gaudi_serve.errors import StartupError


@dataclass(frozen=True)
class Target:
    """A server, and how to ask it."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    chat: bool = False
    stream: bool = True
    extra_body: dict[str, Any] = field(default_factory=dict)
    timeout_s: float = 600  # of silence

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise StartupError(f"the server's URL must start with http:// or https://: {self.url}")

    def open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            self.url.rstrip("/").removesuffix("/v1") + "/v1/",
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=self.timeout_s, sock_read=self.timeout_s),
            read_bufsize=2**22,  # bounds a line, and joined chunks can be long
        )

    def body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        text = {"messages": [{"role": "user", "content": prompt}]}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return {
            "model": self.model,
            **(text if self.chat else {"prompt": prompt}),
            **(streaming if self.stream else {}),
            "max_tokens": max_tokens,
            "temperature": 0.8,
            "top_p": 0.95,
            "ignore_eos": True,
            **self.extra_body,
        }


@dataclass
class Reply:
    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that held output
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    failure: str | None = None


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class _BadReplyError(Exception):
    pass


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


async def send(
    session: aiohttp.ClientSession, target: Target, prompt: str, max_tokens: int
) -> Reply:
    reply = Reply(time.perf_counter())
    path = "chat/completions" if target.chat else "completions"
    try:
        async with session.post(path, json=target.body(prompt, max_tokens)) as response:
            if response.status != 200:
                raise _BadReplyError(f"HTTP {response.status}: {(await response.read())[:200]!r}")
            if target.stream:
                await _read_stream(response, reply)
            else:
                _record(await response.read(), reply)
        if not reply.num_output_tokens:
            raise _BadReplyError("the reply's usage counts no output tokens")
    except _BadReplyError as error:
        reply.failure = str(error)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reply.failure = _describe(error)
    return reply


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> None:
    is_done = False
    async for line in response.content:
        if line.startswith(b"data:"):
            data = line[5:].strip()
            is_done = data == b"[DONE]"
            if not is_done:
                _record(data, reply)
    if not is_done:
        raise _BadReplyError("the stream was cut before [DONE]")


def _record(data: bytes, reply: Reply) -> None:
    chunk = _decode_chunk(data)
    if chunk.error:
        raise _BadReplyError(f"error event: {str(chunk.error)[:200]!r}")
    for choice in chunk.choices:
        if choice.finish_reason in ("abort", "error"):
            raise _BadReplyError(f"finish_reason {choice.finish_reason}")
        only_names_role = choice.delta and choice.delta.role and not choice.delta.content
        if not only_names_role:
            reply.chunk_times.append(time.perf_counter())
    if chunk.usage:
        reply.num_prompt_tokens = chunk.usage.prompt_tokens
        reply.num_output_tokens = chunk.usage.completion_tokens


def find_model(target: Target) -> str:
    """The first model that the server lists."""

    async def ask() -> str:
        async with target.open_session() as session, session.get("models") as response:
            response.raise_for_status()
            return str((await response.json())["data"][0]["id"])

    try:
        return asyncio.run(ask())
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise StartupError(
            f"cannot list the models at {target.url} ({_describe(error)}): "
            "check the server, or give --model"
        ) from None


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
