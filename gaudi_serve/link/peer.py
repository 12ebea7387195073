"""A worker's or an ingress's end of its link."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Self

import msgspec
import zmq

from gaudi_serve.link.protocol import (
    PROBE,
    VERSION,
    Address,
    Dismissed,
    FromScheduler,
    Hello,
    Peer,
    ToScheduler,
    Welcome,
)
from gaudi_serve.link.sockets import Mailbox, open_socket

logger = logging.getLogger(__name__)

Locate = Callable[[], Awaitable[Address]]  # raises ConnectionError while there is no scheduler

_MAX_BATCH = 64
_REDIAL_DELAY_S = 0.5


class LinkLostError(ConnectionError):
    pass


class Link:
    def __init__(self, address: Address, peer: Peer, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._heard_at = time.monotonic()
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(FromScheduler)
        socket = open_socket(zmq.DEALER, timeout_s)
        socket.reconnect_ivl = -1  # a silent reconnection would hide lost messages
        if address.node == peer.node:
            socket.connect(address.file_endpoint)
        else:
            socket.ipv6 = "[" in address.tcp_endpoint
            socket.curve_serverkey = address.server_key
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(address.tcp_endpoint)
        self._mailbox = Mailbox(socket)
        self.send(Hello(VERSION, address.token, peer))

    def send(self, message: Hello | ToScheduler) -> None:
        """Never blocks or fails: a loss shows in `receive`."""
        self._mailbox.try_to_send(self._encoder.encode(message))

    async def receive(self, limit: int = _MAX_BATCH) -> list[FromScheduler]:
        """The messages that are waiting, or none after a short wait."""
        if frames := await self._mailbox.receive(limit):
            self._heard_at = time.monotonic()
        elif not self._mailbox.try_to_send(PROBE):
            raise LinkLostError("the connection was closed")
        elif time.monotonic() - self._heard_at > self._timeout_s:
            raise LinkLostError(f"the scheduler has been silent for {self._timeout_s:g} s")
        try:
            messages = [self._decoder.decode(frame) for (frame,) in frames if frame != PROBE]
        except ValueError as error:
            raise LinkLostError(f"a message could not be read: {error}") from None
        for message in messages:
            if isinstance(message, Dismissed):
                raise LinkLostError(message.reason)
        return messages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._mailbox.close()


async def dial(locate: Locate, peer: Peer, timeout_s: float) -> Link:
    """A link to whichever scheduler is in charge, however long that takes."""
    last_reason = None
    while True:
        try:
            with ExitStack() as on_failure:
                link = on_failure.enter_context(Link(await locate(), peer, timeout_s))
                while await link.receive(limit=1) != [Welcome()]:
                    pass
                on_failure.pop_all()
                return link
        except ConnectionError as error:
            if isinstance(error, LinkLostError) and str(error) != last_reason:
                last_reason = str(error)
                logger.warning("%s %s cannot join: %s", peer.role, peer.id, last_reason)
        await asyncio.sleep(_REDIAL_DELAY_S)
