"""The engine in one process: the scheduler on its caller's thread, the executor on another."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from gaudi_serve.config import EngineSettings
from gaudi_serve.executor import open_executor
from gaudi_serve.frontend.engine import Listener
from gaudi_serve.frontend.frontend import Frontend
from gaudi_serve.messages import FinishReason, StepResult, is_last
from gaudi_serve.scheduler import Scheduler

if TYPE_CHECKING:
    from gaudi_serve.executor.executor import Executor

_WORKER = "local"


class LocalEngine:
    """An `Engine` that advances when `step` is called.

    Steps run on their own thread, so that text is handled while the next one computes, and so that
    Ctrl-C never lands inside one.
    """

    def __init__(self, executor: "Executor", scheduler: Scheduler | None = None) -> None:
        self.spec = executor.spec
        self._executor = executor
        self._scheduler = scheduler or Scheduler()
        self._scheduler.add_worker(_WORKER, executor.spec)
        self._thread = ThreadPoolExecutor(1, "executor")
        self._in_flight: deque[Future[StepResult]] = deque()
        self._listeners: dict[str, Listener] = {}

    @property
    def is_ready(self) -> bool:
        return self._scheduler.is_ready

    def submit(self, listener: Listener) -> None:
        request = listener.request
        self._listeners[request.id] = listener
        self._scheduler.submit(request)

    def abort(self, request_id: str, reason: FinishReason = FinishReason.ABORT) -> None:
        self._listeners.pop(request_id, None)
        self._scheduler.abort(request_id, reason)

    async def status(self) -> dict[str, Any]:
        return self._scheduler.status() | {"scheduler": {"pid": os.getpid()}}

    async def metrics(self) -> bytes:
        return self._scheduler.metrics()

    async def trace(self) -> str:
        return self._scheduler.trace()

    def step(self) -> None:
        """Wait for the next step's result, and hand out its events."""
        self._launch()
        if self._in_flight:
            result = self._in_flight[0].result()
            self._in_flight.popleft()
            self._scheduler.commit(_WORKER, result)
            self._launch()
        self._deliver()

    def close(self) -> None:
        self._thread.shutdown()
        self._executor.close()

    def _launch(self) -> None:
        while plan := self._scheduler.plan(_WORKER):
            self._in_flight.append(self._thread.submit(self._executor.step, plan))

    def _deliver(self) -> None:
        for event in self._scheduler.take_events():
            if listener := self._listeners.get(event.request_id):
                if is_last(event):
                    del self._listeners[event.request_id]
                listener.receive(event)


def open_local(settings: EngineSettings) -> tuple[Frontend, LocalEngine]:
    executor = open_executor(settings)
    return Frontend(executor.checkpoint, settings), LocalEngine(executor)
