"""Many streamed completions at once, with something done to the server in their midst."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

import aiohttp

# Each keeps another kind of state, which a worker must rebuild when it takes a request over.
KINDS = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0.9, "top_p": 0.95, "ignore_eos": True},
    {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "ignore_eos": True},
    {"structured_outputs": {"regex": "([a-z]{2,6}[0-9] ){1000}"}},
]


@dataclass
class Stream:
    status: int | None = None
    headers: dict = field(default_factory=dict)
    text: str = ""
    token_ids: list = field(default_factory=list)
    times: list = field(default_factory=list)  # of its chunks
    finish_reason: str | None = None
    error: object = None

    @property
    def outcome(self):
        return self.status, self.error, self.finish_reason, self.token_ids, self.text

    @property
    def longest_pause_s(self):
        return max((later - earlier for earlier, later in pairwise(self.times)), default=0)


def make_bodies(count, max_tokens=400, seed=0, kinds=KINDS):
    random = Random(seed)
    return [
        {
            "prompt": [random.randrange(3, 300) for _ in range(random.randrange(2, 60))],
            "seed": random.randrange(2**31),
            "max_tokens": max_tokens,
            **kinds[index % len(kinds)],
        }
        for index in range(count)
    ]


def run_streams(service, bodies, meanwhile=None, after_tokens=1):
    """Calls `meanwhile(streams)` on another thread, once a stream has `after_tokens` tokens."""
    return asyncio.run(_run(service, bodies, meanwhile, after_tokens))


@contextmanager
def under_load(service, num_streams=8):
    """Keeps streams running, and checks that none of them fails."""

    def keep_running():
        while not has_ended.is_set():
            streams = run_streams(service, make_bodies(num_streams))
            assert all_finished(streams), [stream.error for stream in streams]

    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            yield
        finally:
            has_ended.set()
        running.result()


def outcomes(streams):
    return [stream.outcome for stream in streams]


def all_finished(streams):
    return all(stream.finish_reason == "length" and not stream.error for stream in streams)


async def _run(service, bodies, meanwhile, after_tokens):
    streams = [Stream() for _ in bodies]
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {service.api_key}"},
        timeout=aiohttp.ClientTimeout(sock_read=300),
    ) as session:
        pairs = zip(bodies, streams, strict=True)
        reading = asyncio.gather(*(_read(session, service, *pair) for pair in pairs))
        if meanwhile:
            while not any(len(stream.token_ids) >= after_tokens for stream in streams):
                assert not reading.done(), streams[0]
                await asyncio.sleep(0.002)
            await asyncio.to_thread(meanwhile, streams)
        await reading
    return streams


async def _read(session, service, body, stream):
    body = {"model": service.model, "stream": True, "return_token_ids": True} | body
    try:
        async with session.post(f"{service.url}/v1/completions", json=body) as response:
            stream.status, stream.headers = response.status, response.headers
            if response.status != 200:
                stream.error = await response.text()
                return
            async for line in response.content:
                if line.startswith(b"data: {"):
                    _record(json.loads(line[6:]), stream)
    except aiohttp.ClientError as error:
        stream.error = error


def _record(chunk, stream):
    stream.times.append(time.monotonic())
    stream.error = chunk.get("error")
    for choice in chunk.get("choices", []):
        stream.text += choice["text"]
        stream.token_ids += choice["token_ids"]
        stream.finish_reason = choice.get("finish_reason")
