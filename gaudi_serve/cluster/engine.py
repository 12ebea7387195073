"""The engine as an ingress sees it: a scheduler at the end of a link, which may be replaced."""

import asyncio
import json
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.frontend.engine import Listener
from gaudi_serve.link.peer import Link, LinkLostError
from gaudi_serve.link.protocol import Answer, Events, Query, Readiness, Report
from gaudi_serve.messages import Abort, Event, Failed, Fault, FinishReason, is_last

logger = logging.getLogger(__name__)

_RETRY_AFTER_S = 5
_SHUTTING_DOWN = "the server is shutting down"


class LinkedEngine:
    """Its listeners hold their requests' whole state, so they outlive any scheduler."""

    def __init__(self, dial: Callable[[], Awaitable[Link]], settings: QueueSettings) -> None:
        self._dial = dial
        self._settings = settings
        self._link: Link | None = None
        self._listeners: dict[str, Listener] = {}
        self._deadlines: dict[str, asyncio.TimerHandle] = {}  # while there is no link
        self._answers: deque[asyncio.Future[bytes]] = deque()
        self._is_closed = False
        self.is_ready = False
        self.has_heard = asyncio.Event()  # from a scheduler, whether it is ready

    async def run(self) -> None:
        while True:
            with await self._dial() as link:
                self._attach(link)
                try:
                    await self._listen(link)
                except LinkLostError as error:
                    self._detach(error)

    def submit(self, listener: Listener) -> None:
        request = listener.request
        self._listeners[request.id] = listener
        if self._is_closed:
            self._fail(request.id, Fault.UNAVAILABLE, _SHUTTING_DOWN)
        elif self._link:
            self._link.send(request)
        elif len(self._listeners) > self._settings.max_num_queued_reqs:
            self._fail(request.id, Fault.OVERLOADED, "too many requests are waiting")
        else:
            self._wait_for_scheduler(request.id)

    def abort(self, request_id: str, reason: FinishReason = FinishReason.ABORT) -> None:
        if self._forget(request_id) and self._link:
            self._link.send(Abort(request_id, reason))

    def close(self) -> None:
        """End every request, open or yet to come, with an error."""
        self._is_closed = True
        for request_id in list(self._listeners):
            self._fail(request_id, Fault.UNAVAILABLE, _SHUTTING_DOWN)

    async def status(self) -> dict[str, Any]:
        return json.loads(await self._query("status"))

    async def metrics(self) -> bytes:
        return await self._query("metrics")

    async def trace(self) -> str:
        return (await self._query("trace")).decode()

    def _attach(self, link: Link) -> None:
        self._link = link
        while self._deadlines:
            self._deadlines.popitem()[1].cancel()
        for listener in self._listeners.values():
            link.send(listener.request)

    def _detach(self, error: LinkLostError) -> None:
        if self._listeners:
            logger.warning("%d requests wait for a scheduler: %s", len(self._listeners), error)
        self._link = None
        self.is_ready = False
        for request_id in self._listeners:
            self._wait_for_scheduler(request_id)
        while self._answers:
            if not (answer := self._answers.popleft()).cancelled():
                answer.set_exception(ConnectionError("the scheduler was lost"))

    async def _listen(self, link: Link) -> None:
        while True:
            for message in await link.receive():
                match message:
                    case Events(events):
                        for event in events:
                            self._deliver(event)
                    case Readiness(is_ready):
                        self.is_ready = is_ready
                        self.has_heard.set()
                    case Answer(body) if not (answer := self._answers.popleft()).cancelled():
                        answer.set_result(body)

    def _deliver(self, event: Event) -> None:
        find = self._forget if is_last(event) else self._listeners.get
        if listener := find(event.request_id):
            try:
                listener.receive(event)
            except Exception:  # a request fails alone
                logger.exception("request %s could not take its output", event.request_id)
                self.abort(event.request_id, FinishReason.ERROR)
                listener.receive(Failed(event.request_id, Fault.INTERNAL, "internal error"))

    def _wait_for_scheduler(self, request_id: str) -> None:
        timeout_s = self._settings.worker_wait_timeout_s
        message = f"no scheduler was reachable for {timeout_s:g} s"
        self._deadlines[request_id] = asyncio.get_running_loop().call_later(
            timeout_s, self._fail, request_id, Fault.UNAVAILABLE, message
        )

    def _fail(self, request_id: str, fault: Fault, message: str) -> None:
        if listener := self._listeners.get(request_id):
            self.abort(request_id, FinishReason.ERROR)
            listener.receive(Failed(request_id, fault, message, _RETRY_AFTER_S))

    def _forget(self, request_id: str) -> Listener | None:
        if deadline := self._deadlines.pop(request_id, None):
            deadline.cancel()
        return self._listeners.pop(request_id, None)

    async def _query(self, report: Report) -> bytes:
        if not self._link:
            raise ConnectionError("no scheduler is reachable")
        self._answers.append(answer := asyncio.get_running_loop().create_future())
        self._link.send(Query(report))
        return await answer
