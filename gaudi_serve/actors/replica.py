"""What the three kinds of replica have in common."""

import asyncio
import hashlib
import logging
import os
from collections.abc import Coroutine
from typing import Any, Literal, NoReturn

import ray
from msgspec.structs import replace
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from gaudi_serve.config import ServerSettings
from gaudi_serve.config.model import ModelSettings
from gaudi_serve.link.peer import Link, dial
from gaudi_serve.link.protocol import Address, Peer

logger = logging.getLogger(__name__)

SERVE_NAMESPACE = "serve"  # of Ray, in which Serve names its actors
_LOCATE_TIMEOUT_S = 3


def model_digest(settings: ServerSettings) -> str:
    """While Serve rolls out new settings, old and new replicas meet. Alike ones may cooperate."""
    decisive = {*ModelSettings.model_fields, "dtype", "kv_cache_dtype"}
    return hashlib.sha256(settings.model_dump_json(include=decisive).encode()).hexdigest()


def link_timeout_s(settings: ServerSettings) -> float:
    # Longer than a stall, so that a frozen worker is taken for hung and ended, not just lost.
    return settings.stall_timeout_s + 2


class Dialer:
    """Reaches the scheduler as this replica. Make it in the replica's constructor."""

    def __init__(
        self,
        role: Literal["ingress", "worker"],
        settings: ServerSettings,
        scheduler: DeploymentHandle,
    ) -> None:
        context = ray.get_runtime_context()
        self.peer = Peer(
            id=serve.get_replica_context().replica_id.unique_id,
            role=role,
            node=context.get_node_id(),
            host=ray.util.get_node_ip_address(),
            pid=os.getpid(),
            actor_name=context.get_actor_name() or "",
            model_digest=model_digest(settings),
        )
        self._timeout_s = link_timeout_s(settings)
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()

    async def dial(self, fingerprint: str | None = None) -> Link:
        peer = replace(self.peer, fingerprint=fingerprint)
        return await dial(self._locate, peer, self._timeout_s)

    async def _locate(self) -> Address:
        # A handle may be tied to the replica's event loop, and a worker steps on another.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._ask(), self._loop))

    async def _ask(self) -> Address:
        try:
            async with asyncio.timeout(_LOCATE_TIMEOUT_S):
                return await self._scheduler.address.remote()
        except (TimeoutError, RayError, RayServeException) as error:
            raise ConnectionError("there is no scheduler") from error


def start_vital_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Run something without which this replica is useless."""

    def check(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            crash(error)

    task = asyncio.create_task(work)
    task.add_done_callback(check)
    return task


def crash(error: BaseException) -> NoReturn:
    """State that met an unexpected error is not to be trusted. Dying starts the failover."""
    logger.critical("this replica exits after an error", exc_info=error)
    os._exit(1)
