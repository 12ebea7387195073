"""Connects a `Scheduler` to its peers: messages go in, plans and events come out."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from gaudi_serve.link.hub import Hub
from gaudi_serve.link.protocol import (
    Answer,
    Events,
    Leaving,
    Peer,
    Query,
    Readiness,
    Report,
    Starting,
    ToScheduler,
    Warm,
)
from gaudi_serve.messages import Abort, Event, Progress, Request, StepResult, is_last
from gaudi_serve.scheduler import ProtocolError, Scheduler

logger = logging.getLogger(__name__)

_TICK_S = 0.5


class Switchboard:
    def __init__(
        self,
        scheduler: Scheduler,
        *,
        node: str,
        host: str,
        timeout_s: float,
        model_digest: str,
        end_worker: Callable[[Peer], None],
    ) -> None:
        self.hub = Hub(node, host, timeout_s, self)
        self._scheduler = scheduler
        self._host = host
        self._model_digest = model_digest
        self._end_worker = end_worker
        self._owners: dict[str, str] = {}  # the ingress of each request
        self._starting: dict[str, Progress | None] = {}
        self._leaving: set[str] = set()
        self._was_ready = False
        self._ticked_at = 0.0

    async def run(self) -> None:
        while True:
            await self.hub.poll()
            self._tick()
            for worker_id, plan in self._scheduler.plan_all():
                self.hub.send(worker_id, plan)
            self._deliver_events()
            self._release_drained_workers()
            self._announce_readiness()

    def refusal(self, peer: Peer) -> str | None:
        if peer.model_digest != self._model_digest:
            return "the scheduler serves another model, or another precision"
        known = {other.fingerprint for other in self.hub.peers} - {None}
        if peer.fingerprint and known - {peer.fingerprint}:
            return "its checkpoint differs from the one in use: pin a `revision`"
        return None

    def joined(self, peer: Peer) -> None:
        if peer.role == "ingress":
            self.hub.send(peer.id, Readiness(self._was_ready))
        else:
            self._starting[peer.id] = None

    def received(self, peer: Peer, message: ToScheduler) -> None:
        match peer.role, message:
            case "worker", StepResult() as result:
                self._commit(peer, result)
            case "ingress", Request() as request:
                self._owners[request.id] = peer.id
                self._scheduler.submit(request)
            case "ingress", Abort(request_id, reason):
                self._owners.pop(request_id, None)
                self._scheduler.abort(request_id, reason)
            case "ingress", Query(report):
                self.hub.send(peer.id, Answer(self._report(report)))
            case "worker", Starting(progress) if peer.id in self._starting:
                self._starting[peer.id] = progress
            case "worker", Warm(spec) if peer.id in self._starting:
                del self._starting[peer.id]
                self._scheduler.add_worker(peer.id, spec)
                logger.info("worker %s is ready on %s, pid %d", peer.id, peer.host, peer.pid)
            case "worker", Leaving() if peer.id not in self._starting:
                self._leaving.add(peer.id)
                self._scheduler.drain_worker(peer.id)
            case _:
                self.dropped()

    def left(self, peer: Peer) -> None:
        if peer.role == "ingress":
            for request_id in [r for r, owner in self._owners.items() if owner == peer.id]:
                del self._owners[request_id]
                self._scheduler.abort(request_id)
        elif peer.id in self._starting:
            del self._starting[peer.id]
        else:
            if peer.id not in self._leaving:
                logger.warning("worker %s was lost; its requests go on elsewhere", peer.id)
            self._leaving.discard(peer.id)
            self._scheduler.remove_worker(peer.id)

    def dropped(self) -> None:
        self._scheduler.count_dropped_messages()

    def _commit(self, worker: Peer, result: StepResult) -> None:
        try:
            self._scheduler.commit(worker.id, result)
        except ProtocolError as error:
            self.dropped()
            self.hub.dismiss(worker.id, str(error))

    def _tick(self) -> None:
        if time.monotonic() - self._ticked_at < _TICK_S:
            return
        self._ticked_at = time.monotonic()
        stalled = self._scheduler.tick()
        for worker in [peer for peer in self.hub.peers if peer.id in stalled]:
            logger.error("worker %s hangs, and is being ended", worker.id)
            self.hub.dismiss(worker.id, "a step did not finish")
            self._end_worker(worker)

    def _deliver_events(self) -> None:
        batches: defaultdict[str, list[Event]] = defaultdict(list)
        for event in self._scheduler.take_events():
            if owner := self._owners.get(event.request_id):
                batches[owner].append(event)
                if is_last(event):
                    del self._owners[event.request_id]
        for owner, events in batches.items():
            self.hub.send(owner, Events(events))

    def _release_drained_workers(self) -> None:
        for worker_id in [w for w in self._leaving if self._scheduler.is_drained(w)]:
            self.hub.dismiss(worker_id, "drained")

    def _announce_readiness(self) -> None:
        if self._scheduler.is_ready != self._was_ready:
            self._was_ready = not self._was_ready
            for peer in self.hub.peers:
                if peer.role == "ingress":
                    self.hub.send(peer.id, Readiness(self._was_ready))

    def _report(self, report: Report) -> bytes:
        match report:
            case "metrics":
                return self._scheduler.metrics()
            case "trace":
                return self._scheduler.trace().encode()
            case "status":
                return msgspec.json.encode(self._status())

    def _status(self) -> dict[str, Any]:
        status = self._scheduler.status()
        figures = status["workers"] | {
            worker_id: {"state": "starting", "running": 0, "progress": progress}
            for worker_id, progress in self._starting.items()
        }
        places = {p: {"id": p.id, "node": p.host, "pid": p.pid} for p in self.hub.peers}
        return status | {
            "scheduler": {"node": self._host, "pid": os.getpid()},
            "ingresses": [place for peer, place in places.items() if peer.role == "ingress"],
            "workers": [place | figures[p.id] for p, place in places.items() if p.id in figures],
        }
