"""A worker's replica. The executor lives on a thread of its own, so Serve is always answered."""

import asyncio
import gc
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ray.serve.handle import DeploymentHandle

from gaudi_serve.actors.ranks import Ranks
from gaudi_serve.actors.replica import Dialer, crash, start_vital_task
from gaudi_serve.actors.stepper import Stepper
from gaudi_serve.config import ServerSettings
from gaudi_serve.executor import open_executor
from gaudi_serve.link.peer import LinkLostError
from gaudi_serve.link.protocol import Starting
from gaudi_serve.logs import set_up_logging
from gaudi_serve.messages import Progress

if TYPE_CHECKING:
    from gaudi_serve.executor.executor import Executor

logger = logging.getLogger(__name__)

# The scheduler ends a worker that hangs. This is for one whose scheduler died before it could.
_LONGEST_STEP_S = 600


class WorkerReplica:
    _stepper: Stepper | None = None

    async def __init__(self, settings: ServerSettings, scheduler: DeploymentHandle) -> None:  # type: ignore[misc]
        """Load and warm up. Serve checks no health before this returns, however long it takes."""
        set_up_logging(settings.log_format, settings.log_level)
        self._settings = settings
        self._scheduler = scheduler
        self._dialer = Dialer("worker", settings, scheduler)
        self._progress: Progress | None = None
        self._ranks = Ranks(settings)
        self._reporter = start_vital_task(self._report_progress())
        started: Future[Stepper] = Future()
        self._thread = threading.Thread(target=self._work, args=[started], name="step", daemon=True)
        self._thread.start()
        try:
            self._stepper = await self._ranks.unless_one_fails(asyncio.wrap_future(started))
        finally:
            self._reporter.cancel()
        self._watcher = start_vital_task(self._ranks.watch())

    async def check_health(self) -> None:
        if self._stepper and self._stepper.seconds_in_step > _LONGEST_STEP_S:
            raise RuntimeError(f"a step has been running for more than {_LONGEST_STEP_S} s")

    async def record_autoscaling_stats(self) -> dict[str, float]:
        load = await self._scheduler.load.remote()
        return {"demand": load.demand, "queue_wait_s": load.queue_wait_s}

    async def __del__(self) -> None:
        """Let the requests move or finish. Serve ends the replica after the drain timeout."""
        if self._stepper:
            self._watcher.cancel()
            self._stepper.leave()
            await asyncio.to_thread(self._thread.join)

    def open_executor(self) -> "Executor":
        on_progress = partial(setattr, self, "_progress")
        return open_executor(self._settings, on_progress, self._ranks.rendezvous)

    def _work(self, started: Future[Stepper]) -> None:
        try:
            executor = self.open_executor()
        except Exception as error:
            started.set_exception(error)
            return
        gc.freeze()  # or every full collection walks through all of torch, in mid-step
        try:
            asyncio.run(self._step_until_dismissed(executor, started))
            executor.close()
        except Exception as error:
            crash(error)

    async def _step_until_dismissed(self, executor: "Executor", started: Future[Stepper]) -> None:
        dial = partial(self._dialer.dial, executor.checkpoint.fingerprint)
        stepper = Stepper(executor.spec, executor.step, dial)
        started.set_result(stepper)
        await stepper.run()

    async def _report_progress(self) -> None:
        while True:
            with suppress(LinkLostError), await self._dialer.dial() as link:
                while True:
                    link.send(Starting(self._progress))
                    await link.receive()
