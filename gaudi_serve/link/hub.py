"""The scheduler's end of every link."""

import secrets
import tempfile
import time
from typing import Protocol

import msgspec
import zmq

from gaudi_serve.link.protocol import (
    PROBE,
    PROBE_PERIOD_S,
    VERSION,
    Address,
    Dismissed,
    FromScheduler,
    Hello,
    Peer,
    ToScheduler,
    Welcome,
)
from gaudi_serve.link.sockets import Mailbox, has_waiting, open_socket

_MAX_BATCH = 1024
_FAILED_HANDSHAKES = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Handler(Protocol):
    def refusal(self, peer: Peer) -> str | None:
        """Why a peer that knows the token may not join, if it may not."""

    def joined(self, peer: Peer) -> None: ...

    def received(self, peer: Peer, message: ToScheduler) -> None: ...

    def left(self, peer: Peer) -> None: ...

    def dropped(self) -> None:
        """A message was garbage, of another version, or from a stranger."""


class Hub:
    def __init__(self, node: str, host: str, timeout_s: float, handler: Handler) -> None:
        self._handler = handler
        self._peers: dict[bytes, Peer] = {}  # by ZeroMQ's name for the connection
        self._routes: dict[str, bytes] = {}  # by peer id
        self._dismissed: set[bytes] = set()  # whatever they still send is late, not garbage
        self._probed_at = 0.0
        self._encoder = msgspec.msgpack.Encoder()
        self._decoder = msgspec.msgpack.Decoder(Hello | ToScheduler)
        self._folder = tempfile.TemporaryDirectory(prefix="gaudi-link-")  # for this user alone
        self._socket = open_socket(zmq.ROUTER, timeout_s)
        self._socket.router_mandatory = True
        self._refusals = self._socket.get_monitor_socket(_FAILED_HANDSHAKES)
        self.address = self._listen(node, host)
        self._mailbox = Mailbox(self._socket)

    @property
    def peers(self) -> list[Peer]:
        return list(self._peers.values())

    async def poll(self) -> None:
        """Hand what has happened to the handler. Waits for at most a probe period."""
        for route, *frames in await self._mailbox.receive(_MAX_BATCH):
            if frames != [PROBE] and route not in self._dismissed:
                self._take(route, frames)
        if time.monotonic() - self._probed_at >= PROBE_PERIOD_S:
            self._probe()

    def send(self, peer_id: str, message: FromScheduler) -> None:
        """A failure shows at the next probe, when the peer is reported to have left."""
        if route := self._routes.get(peer_id):
            self._write(route, self._encoder.encode(message))

    def dismiss(self, peer_id: str, reason: str) -> None:
        if route := self._routes.get(peer_id):
            self._turn_away(route, reason)
            self._forget(route)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._refusals.close()
        self._mailbox.close()
        self._folder.cleanup()

    def _listen(self, node: str, host: str) -> Address:
        file_endpoint = f"ipc://{self._folder.name}/link"
        self._socket.bind(file_endpoint)
        # An option holds for the binds that follow it, so only TCP is encrypted.
        server_key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.ipv6 = ":" in host
        self._socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
        tcp_endpoint = self._socket.get_string(zmq.LAST_ENDPOINT)
        return Address(node, file_endpoint, tcp_endpoint, server_key, secrets.token_bytes(32))

    def _take(self, route: bytes, frames: list[bytes]) -> None:
        try:
            (frame,) = frames
            message = self._decoder.decode(frame)
        except (ValueError, RecursionError):
            message = None
        peer = self._peers.get(route)
        if peer and message and not isinstance(message, Hello):
            self._handler.received(peer, message)
        elif not peer and isinstance(message, Hello):
            self._greet(route, message)
        else:
            self._handler.dropped()
            if peer:  # a link delivers everything or is lost
                self.dismiss(peer.id, "a message could not be read")

    def _greet(self, route: bytes, hello: Hello) -> None:
        peer = hello.peer
        if not secrets.compare_digest(hello.token, self.address.token):
            self._handler.dropped()
        elif hello.version != VERSION:
            self._handler.dropped()
            self._turn_away(route, f"the scheduler speaks version {VERSION}, not {hello.version}")
        elif reason := self._handler.refusal(peer):
            self._turn_away(route, reason)
        else:
            self.dismiss(peer.id, "the same peer has dialled again")
            self._peers[route], self._routes[peer.id] = peer, route
            self.send(peer.id, Welcome())
            self._handler.joined(peer)

    def _turn_away(self, route: bytes, reason: str) -> None:
        self._write(route, self._encoder.encode(Dismissed(reason)))
        self._dismissed.add(route)

    def _probe(self) -> None:
        self._probed_at = time.monotonic()
        while has_waiting(self._refusals):
            self._refusals.recv_multipart(zmq.DONTWAIT)
            self._handler.dropped()
        self._dismissed = {route for route in self._dismissed if self._write(route, PROBE)}
        for route in [route for route in self._peers if not self._write(route, PROBE)]:
            self._forget(route)

    def _forget(self, route: bytes) -> None:
        peer = self._peers.pop(route)
        del self._routes[peer.id]
        self._handler.left(peer)

    def _write(self, route: bytes, frame: bytes) -> bool:
        return self._mailbox.try_to_send(route, frame)
