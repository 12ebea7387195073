"""What the two ends of a link say to each other, besides the engine's own messages."""

from typing import Literal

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

VERSION = 2  # of this module and of `messages`

# An empty message. Sending one is how either end learns that the connection has gone.
PROBE = b""
PROBE_PERIOD_S = 0.25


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
