"""What the two ends of a link say to each other, besides the engine's own messages."""

from typing import Any, Literal

import zmq
import zmq.asyncio
from msgspec import Struct

from gaudi_serve.messages import (
    Abort,
    Event,
    Progress,
    Request,
    StepPlan,
    StepResult,
    WorkerSpec,
)

VERSION = 1  # of this module and of `messages`

# An empty message. Sending one is how either end learns that the connection has gone.
PROBE = b""
PROBE_PERIOD_S = 0.25

_MAX_MESSAGE_BYTES = 256 << 20


class Address(Struct, frozen=True):
    """How to reach one scheduler. It is a secret, which only Ray's handles carry."""

    node: str  # peers on this node use the socket file, the others TCP with CURVE
    file_endpoint: str
    tcp_endpoint: str
    server_key: bytes
    token: bytes


class Peer(Struct, frozen=True):
    id: str
    role: Literal["ingress", "worker"]
    node: str
    host: str
    pid: int
    actor_name: str
    model_digest: str  # of the settings that change the output
    fingerprint: str | None = None  # of the checkpoint, once it has been opened


# Peer to scheduler


class Hello(Struct, frozen=True, tag=True):
    version: int
    token: bytes
    peer: Peer


class Starting(Struct, frozen=True, tag=True):
    progress: Progress | None


class Warm(Struct, frozen=True, tag=True):
    spec: WorkerSpec


class Leaving(Struct, frozen=True, tag=True):
    """The worker asks to be dismissed once its requests have ended or moved."""


Report = Literal["status", "metrics", "trace"]


class Query(Struct, frozen=True, tag=True):
    report: Report


ToScheduler = Request | Abort | Query | Starting | Warm | StepResult | Leaving


# Scheduler to peer


class Welcome(Struct, frozen=True, tag=True):
    pass


class Dismissed(Struct, frozen=True, tag=True):
    reason: str


class Events(Struct, frozen=True, tag=True):
    events: list[Event]


class Readiness(Struct, frozen=True, tag=True):
    is_ready: bool


class Answer(Struct, frozen=True, tag=True):
    """Answers come in the order of their queries."""

    body: bytes


FromScheduler = Welcome | Dismissed | Events | Readiness | Answer | StepPlan


def open_socket(kind: int, timeout_s: float) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = _MAX_MESSAGE_BYTES
    socket.rcvtimeo = round(PROBE_PERIOD_S * 1000)
    # The scheduler bounds what is in flight, so a send that fails means a lost connection.
    socket.hwm = 0
    # ZeroMQ's own thread answers these, so a busy peer passes and a frozen or cut-off one fails.
    socket.heartbeat_ivl = 1000
    socket.heartbeat_timeout = round(timeout_s * 1000)
    return socket


def has_waiting(socket: zmq.asyncio.Socket) -> bool:
    return bool(int(socket.events) & zmq.POLLIN)


def try_to_send(socket: zmq.asyncio.Socket, *frames: bytes) -> bool:
    sent: Any = socket.send_multipart(frames, zmq.DONTWAIT)  # a future that is already done
    return not sent.exception()


async def receive_waiting(socket: zmq.asyncio.Socket, limit: int) -> list[list[bytes]]:
    """The messages that are waiting, or the next to come. Empty after a probe period of silence."""
    try:
        messages = [await socket.recv_multipart()]
    except zmq.Again:
        return []
    while len(messages) < limit and has_waiting(socket):
        messages.append(await socket.recv_multipart())
    return messages
