"""The ingress's replica: the HTTP routes, behind Serve's proxy or on a port of their own."""

import asyncio
import gc
import resource
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import uvicorn
from ray.serve.handle import DeploymentHandle

from gaudi_serve.actors.replica import Dialer, start_vital_task
from gaudi_serve.cluster import listening
from gaudi_serve.cluster.api_keys import gather_keys
from gaudi_serve.cluster.engine import LinkedEngine
from gaudi_serve.config import ServerSettings
from gaudi_serve.logs import set_up_logging

if TYPE_CHECKING:
    from fastapi import FastAPI

_BACKLOG = 4096
_KEEP_ALIVE_S = 75  # longer than clients and load balancers keep an idle connection
_TIME_FOR_ERRORS_S = 1


class IngressReplica:
    _server: uvicorn.Server | None = None

    async def __init__(  # type: ignore[misc]
        self,
        settings: ServerSettings,
        api_keys: Sequence[str],
        endpoint: listening.Endpoint | None,
        scheduler: DeploymentHandle,
        workers: DeploymentHandle,  # never called: being bound makes them part of the application
    ) -> None:
        # Only this replica pays for importing transformers.
        from gaudi_serve.cluster.api import build_api
        from gaudi_serve.models.checkpoint import Checkpoint

        set_up_logging(settings.log_format, settings.log_level)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        api_keys = gather_keys(api_keys, settings.api_key_file)
        checkpoint = Checkpoint.open(settings)
        dial = partial(Dialer("ingress", settings, scheduler).dial, checkpoint.fingerprint)
        self._drain_timeout_s = settings.drain_timeout_s
        self._engine = LinkedEngine(dial, settings)
        self._api = build_api(self._engine, settings, checkpoint, api_keys)
        gc.freeze()  # or every full collection stalls the streams
        self._linking = start_vital_task(self._engine.run())
        # Or a new ingress would report a healthy cluster as down, while it dials.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._engine.has_heard.wait(), settings.stall_timeout_s)
        if endpoint:
            self._listen(endpoint)

    def __serve_build_asgi_app__(self) -> "FastAPI":
        return self._api

    async def check_health(self) -> None:
        """It runs on the routes' event loop, so an answer shows that the loop turns."""

    async def __del__(self) -> None:
        """Take no more connections, and let the open ones finish. The proxy does so by itself."""
        if self._server:
            self._server.should_exit = True
            await asyncio.wait([self._serving], timeout=self._drain_timeout_s)
            self._engine.close()
            await asyncio.wait([self._serving], timeout=_TIME_FOR_ERRORS_S)

    def _listen(self, endpoint: listening.Endpoint) -> None:
        config = uvicorn.Config(
            self._api,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._serving = start_vital_task(self._server.serve([listening.join(endpoint)]))
