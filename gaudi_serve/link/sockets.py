"""A ZeroMQ socket on the event loop.

`zmq.asyncio` would do, but its futures cost more than all else that the scheduler does in a step.
"""

import asyncio
from contextlib import suppress

import zmq

from gaudi_serve.link.protocol import PROBE_PERIOD_S

_MAX_MESSAGE_BYTES = 256 << 20
# As plain numbers: operators on pyzmq's flags run Python.
_READABLE, _AT_ONCE, _MORE_AT_ONCE = map(
    int, (zmq.POLLIN, zmq.DONTWAIT, zmq.DONTWAIT | zmq.SNDMORE)
)


def open_socket(kind: int, timeout_s: float) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = _MAX_MESSAGE_BYTES
    # The scheduler bounds what is in flight, so a send that fails means a lost connection.
    socket.hwm = 0
    # ZeroMQ's own thread answers these, so a busy peer passes and a frozen or cut-off one fails.
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = round(timeout_s * 1000)
    return socket


def has_waiting(socket: zmq.Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _READABLE)


class Mailbox:
    """Takes over a socket that is set up. One task receives, and any on its loop may send."""

    def __init__(self, socket: zmq.Socket) -> None:
        self._socket = socket
        self._waiter: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._check)

    def try_to_send(self, *frames: bytes) -> bool:
        try:
            for frame in frames[:-1]:
                self._socket.send(frame, _MORE_AT_ONCE)
            self._socket.send(frames[-1], _AT_ONCE)
        except zmq.ZMQError:
            return False
        finally:
            if self._waiter:  # any use of the socket may swallow its descriptor's signal
                self._check()
        return True

    async def receive(self, limit: int) -> list[list[bytes]]:
        """The messages that are waiting, or the next to come. Empty after a probe period."""
        if has_waiting(self._socket):
            await asyncio.sleep(0)  # a flood of messages must not starve the event loop
        else:
            await self._wait()
        messages: list[list[bytes]] = []
        with suppress(zmq.Again):  # a connection may end in between
            while len(messages) < limit and has_waiting(self._socket):
                messages.append(self._socket.recv_multipart(_AT_ONCE))
        return messages

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    async def _wait(self) -> None:
        self._waiter = self._loop.create_future()
        timer = self._loop.call_later(PROBE_PERIOD_S, self._wake)
        try:
            await self._waiter
        finally:
            self._waiter = None
            timer.cancel()

    def _check(self) -> None:
        if not self._socket.closed and has_waiting(self._socket):
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
