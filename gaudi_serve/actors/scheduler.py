"""The scheduler's replica."""

import asyncio
from contextlib import suppress

import ray

from gaudi_serve.actors.replica import (
    SERVE_NAMESPACE,
    link_timeout_s,
    model_digest,
    start_vital_task,
)
from gaudi_serve.actors.switchboard import Switchboard
from gaudi_serve.config import ServerSettings
from gaudi_serve.link.protocol import Address, Peer
from gaudi_serve.logs import set_up_logging
from gaudi_serve.scheduler import Load, Scheduler


class SchedulerReplica:
    async def __init__(self, settings: ServerSettings) -> None:  # type: ignore[misc]
        set_up_logging(settings.log_format, settings.log_level)
        self._scheduler = Scheduler(
            settings, model_name=settings.model_name, adapter_names=tuple(settings.lora_modules)
        )
        self._switchboard = Switchboard(
            self._scheduler,
            node=ray.get_runtime_context().get_node_id(),
            host=ray.util.get_node_ip_address(),
            timeout_s=link_timeout_s(settings),
            model_digest=model_digest(settings),
            end_worker=_end_worker,
        )
        self._task = start_vital_task(self._switchboard.run())

    async def address(self) -> Address:
        return self._switchboard.hub.address

    async def load(self) -> Load:
        return self._scheduler.load()

    async def check_health(self) -> None:
        """It runs on the switchboard's event loop, so an answer shows that the loop turns."""

    async def __del__(self) -> None:
        """Finish what is open. Serve ends the replica if that outlasts the drain timeout."""
        while not self._scheduler.is_idle:
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.1)  # for the last tokens to leave the socket
        self._task.cancel()
        self._switchboard.hub.close()


def _end_worker(worker: Peer) -> None:
    def kill() -> None:
        with suppress(ValueError):  # it has died meanwhile
            ray.kill(ray.get_actor(worker.actor_name, namespace=SERVE_NAMESPACE))

    asyncio.get_running_loop().run_in_executor(None, kill)
