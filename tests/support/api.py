"""The HTTP routes on a thread of this process, over a real engine or a scripted one."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx
import openai
import uvicorn

from gaudi_serve.cluster.api import build_api
from gaudi_serve.config import ServerSettings
from gaudi_serve.executor import open_executor
from gaudi_serve.messages import FinishReason, Queued, Token
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.scheduler import Scheduler
from tests.support.background_engine import BackgroundEngine

MODEL = "tiny"
TINY_ENGINE = {
    "device": "portable",
    "dtype": "float32",
    "block_size": 16,
    "max_num_seqs": 32,
    "kv_cache_memory_bytes": 2**22,
}


class Api:
    def __init__(self, url, engine, checkpoint, loop):
        self.url, self.engine, self.checkpoint, self.loop = url, engine, checkpoint, loop
        self.http = httpx.Client(base_url=url, timeout=120)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def encode(self, text):
        return self.checkpoint.tokenizer.encode(text, add_special_tokens=False)

    def complete(self, prompt="Hello world", **fields):
        return self.post("/v1/completions", {"prompt": prompt, "temperature": 0} | fields)

    def chat(self, messages="Hello", **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.post("/v1/chat/completions", {"messages": messages, "temperature": 0} | fields)

    def post(self, path, body):
        return self.http.post(path, content=json.dumps(body))

    @contextmanager
    def connect(self, path, body):
        """A socket that has sent a request, and has read nothing."""
        data = json.dumps(body).encode()
        address = httpx.URL(self.url)
        with socket.create_connection((address.host, address.port)) as connection:
            head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
            yield connection


def events_of(response):
    """The events of a stream, without its [DONE]."""
    assert response.status_code == 200, response.text
    lines = [line[6:] for line in response.content.split(b"\n") if line.startswith(b"data: ")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def choice_of(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


class ScriptedEngine:
    """Answers with `script(request)`, a list of events, one in each turn of the event loop."""

    is_ready = True

    def __init__(self, checkpoint):
        self._checkpoint = checkpoint
        self.script = lambda request: [Queued(request.id)]
        self.listeners, self.requests, self.aborts = {}, [], []

    def say(self, text, reason=FinishReason.STOP):
        """Answer with this text, and then an end token if the reason is STOP."""
        token_ids = self._checkpoint.tokenizer.encode(text, add_special_tokens=False)
        token_ids += self._checkpoint.end_token_ids[: reason is FinishReason.STOP]
        self.script = lambda request: [Queued(request.id), *tokens(request, token_ids, reason)]

    def submit(self, listener):
        request = listener.request
        self.requests.append(request)
        self.listeners[request.id] = listener
        self._play(iter(self.script(request)))

    def abort(self, request_id, reason=FinishReason.ABORT):
        self.aborts.append((request_id, reason))
        self.listeners.pop(request_id, None)

    async def status(self):
        raise ConnectionError

    metrics = trace = status

    def _play(self, events):
        event = next(events, None)
        if event and event.request_id in self.listeners:
            self.listeners[event.request_id].receive(event)
            asyncio.get_running_loop().call_soon(self._play, events)


def tokens(request, token_ids, last_reason=None):
    last = len(token_ids) - 1
    return [
        Token(
            request.id, request.num_prompt_tokens + i, one, None, last_reason if i == last else None
        )
        for i, one in enumerate(token_ids)
    ]


@contextmanager
def real_api(model, **settings):
    settings = _settings(model, TINY_ENGINE | settings)
    executor = open_executor(settings)
    adapters = executor.checkpoint.adapter_names
    engine = BackgroundEngine(
        executor, Scheduler(settings, model_name=MODEL, adapter_names=adapters)
    )
    try:
        with _serving(engine, settings, executor.checkpoint) as api:
            yield api
    finally:
        engine.close()


@contextmanager
def scripted_api(model, api_keys=(), **settings):
    settings = _settings(model, settings)
    checkpoint = Checkpoint.open(settings)
    with _serving(ScriptedEngine(checkpoint), settings, checkpoint, api_keys) as api:
        yield api


def _settings(model, settings):
    return ServerSettings.parse({"model": str(model), "served_model_name": MODEL} | settings)


@contextmanager
def _serving(engine, settings, checkpoint, api_keys=()):
    app = build_api(engine, settings, checkpoint, api_keys)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    loop = asyncio.new_event_loop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=loop.run_until_complete, args=[server.serve([listener])])
        thread.start()
        api = Api(f"http://127.0.0.1:{listener.getsockname()[1]}", engine, checkpoint, loop)
        api.app = app
        try:
            api.http.get("/live").raise_for_status()
            yield api
        finally:
            api.http.close()
            api.client.close()
            server.should_exit = True
            thread.join()
            loop.close()
