"""Runs one reply's job and writes its answer. Every streamed token passes through here."""

import asyncio
import logging
import time

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gaudi_serve.cluster.api.errors import ApiError
from gaudi_serve.cluster.api.pacer import Pacer, resolve
from gaudi_serve.cluster.api.reply import Reply
from gaudi_serve.frontend.engine import Engine

READ_TIMEOUT_S = 60.0
_NUM_UNPACED_WRITES = 2  # the first may hold no text yet
_MAX_INLINE_SCORES = 2000
HUNG_UP = 499  # as nginx logs it

log = logging.getLogger("gaudi_serve.requests")


class Exchange(Response):
    """Nothing is sent before the first token, so every refusal is a plain HTTP error."""

    def __init__(self, reply: Reply, engine: Engine, pacer: Pacer) -> None:
        super().__init__()
        self._reply = reply
        self._job = reply.job
        self._engine = engine
        self._pacer = pacer
        self._waiter: asyncio.Future[None] | None = None
        self._num_writes = 0
        self._write_began: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), HUNG_UP
        answer = asyncio.create_task(self._answer(send))
        hang_up = asyncio.create_task(_wait_for_hang_up(receive))
        try:  # Serve's proxy cancels this task on a hang-up, where uvicorn sends a message
            while not (answer.done() or hang_up.done() or self._reader_is_stuck()):
                await asyncio.wait(
                    (answer, hang_up), timeout=READ_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED
                )
            if answer.done():
                status = answer.result()
        finally:
            answer.cancel()
            hang_up.cancel()
            self._job.abort()
            self._log(status, time.monotonic() - began)

    async def _answer(self, send: Send) -> int:
        job, is_streamed = self._job, self._reply.is_streamed
        job.start(self._engine, self._on_change)
        while not (job.failure or (job.has_begun if is_streamed else job.has_ended)):
            await self._change()
        if job.failure:
            error = ApiError.of_failure(job.failure)
            await self._send_json(send, error.status, encode(error.as_json()), error.headers)
            return error.status
        if is_streamed:
            return await self._stream(send)
        reply = self._reply
        is_large = reply.num_scores > _MAX_INLINE_SCORES
        whole = await asyncio.to_thread(reply.whole) if is_large else reply.whole()
        await self._send_json(send, 200, encode(whole), {})
        return 200

    async def _stream(self, send: Send) -> int:
        job, reply = self._job, self._reply
        headers = {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        await self._send_head(send, 200, headers)
        while not (job.has_ended or job.failure):
            if not job.has_changed:
                await self._change()
            elif events := reply.events():
                await self._write(send, events, more_body=True)
                self._num_writes += 1
        if job.failure:
            error = ApiError.of_failure(job.failure)
            await self._write(send, reply.last_events(error), more_body=False)
            return error.status
        await self._write(send, reply.events() + reply.last_events(None), more_body=False)
        return 200

    def _change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _on_change(self) -> None:
        if self._waiter is None:
            return
        if self._num_writes >= _NUM_UNPACED_WRITES and not self._job.has_ended:
            self._pacer.wake(self._waiter)
        else:
            resolve(self._waiter)

    async def _send_json(
        self, send: Send, status: int, body: bytes, headers: dict[str, str]
    ) -> None:
        headers = {"content-type": "application/json", "content-length": str(len(body))} | headers
        await self._send_head(send, status, headers)
        await self._write(send, body, more_body=False)

    async def _send_head(self, send: Send, status: int, headers: dict[str, str]) -> None:
        headers = headers | {"x-request-id": self._reply.id}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, send: Send, body: bytes, more_body: bool) -> None:
        # This waits while the client's buffer is full. Meanwhile text piles up in the job.
        self._write_began = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": more_body})
        self._write_began = None

    def _reader_is_stuck(self) -> bool:
        began = self._write_began
        return began is not None and time.monotonic() - began >= READ_TIMEOUT_S

    def _log(self, status: int, seconds: float) -> None:
        reply = self._reply
        log.info(
            "%s status=%d prompt=%d cached=%d output=%d seconds=%.2f",
            *(reply.id, status, *self._job.usage(), seconds),
            extra={"request_id": reply.id},
        )


async def _wait_for_hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
