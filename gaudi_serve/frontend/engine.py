"""What the HTTP routes need from the engine behind them."""

from typing import Any, Protocol

from gaudi_serve.messages import Event, FinishReason, Request


class Listener(Protocol):
    """The frontend's side of one request."""

    @property
    def request(self) -> Request:
        """The request with every token received so far: what a new scheduler needs to go on."""

    def receive(self, event: Event) -> None:
        """Take the next event. It must not block, and may call `Engine.abort`."""


class Engine(Protocol):
    """Used from one event loop. It forgets a listener after its last event or an abort."""

    @property
    def is_ready(self) -> bool:
        """Whether a request would be served."""

    def submit(self, listener: Listener) -> None: ...

    def abort(self, request_id: str, reason: FinishReason = FinishReason.ABORT) -> None:
        """End a request. Does nothing if it has already ended."""

    async def status(self) -> dict[str, Any]: ...

    async def metrics(self) -> bytes:
        """The whole cluster's series, in Prometheus's text format."""

    async def trace(self) -> str:
        """The lengths of recent requests, as CSV."""
