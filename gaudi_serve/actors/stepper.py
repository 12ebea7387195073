"""A worker's main loop: take a plan, run it, send the result."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from gaudi_serve.link.peer import Link, LinkLostError
from gaudi_serve.link.protocol import Leaving, Warm
from gaudi_serve.messages import StepPlan, StepResult, WorkerSpec

logger = logging.getLogger(__name__)


class Stepper:
    """Steps block the event loop, so it needs one of its own. Other threads may call `leave`."""

    def __init__(
        self,
        spec: WorkerSpec,
        step: Callable[[StepPlan], StepResult],
        dial: Callable[[], Awaitable[Link]],
    ) -> None:
        self._spec = spec
        self._step = step
        self._dial = dial
        self._link: Link | None = None
        self._step_began_at: float | None = None
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.create_task(self._serve_each_scheduler())
        self._is_leaving = False

    @property
    def seconds_in_step(self) -> float:
        began_at = self._step_began_at
        return time.monotonic() - began_at if began_at else 0.0

    async def run(self) -> None:
        """Returns once the worker has left."""
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()

    def leave(self) -> None:
        self._loop.call_soon_threadsafe(self._ask_to_leave)

    def _ask_to_leave(self) -> None:
        self._is_leaving = True
        if self._link:
            self._link.send(Leaving())
        else:
            self._task.cancel()

    async def _serve_each_scheduler(self) -> None:
        while not self._is_leaving:
            try:
                with await self._dial() as self._link:
                    await self._serve(self._link)
            except LinkLostError as error:
                self._link = None
                if not self._is_leaving:
                    logger.warning("this worker lost its scheduler, and stays warm: %s", error)

    async def _serve(self, link: Link) -> None:
        link.send(Warm(self._spec))
        while True:
            for plan in await link.receive():
                assert isinstance(plan, StepPlan)
                self._step_began_at = time.monotonic()
                link.send(self._step(plan))
                self._step_began_at = None
