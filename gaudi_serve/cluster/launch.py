"""`gaudi-serve serve`: deploy the application, watch it start, and drain it on a signal."""

import http.client
import json
import logging
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import ray
from ray import serve

from gaudi_serve.actors.replica import SERVE_NAMESPACE
from gaudi_serve.cluster.application import build_application, check_resources
from gaudi_serve.cluster.embedded import embedded_ray
from gaudi_serve.cluster.listening import Endpoint
from gaudi_serve.config import ServerSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.registry import DevicePlugin, find_device

logger = logging.getLogger(__name__)

IsAlive = Callable[[], bool]

_POLL_S = 0.2
_WATCH_PERIOD_S = 5
_PROGRESS_PERIOD_S = 2
# Serve hands over a replica's error as the text of its traceback.
_READABLE_ERROR = re.compile(r"^gaudi_serve\.\S*(?:Startup|Device)Error: (.+)", re.MULTILINE)


def launch(
    settings: ServerSettings,
    api_keys: Sequence[str],
    endpoint: Endpoint,
    address: str | None,
    name: str,
) -> None:
    """Serve until Ctrl-C or SIGTERM. A second one cuts the drain short."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        ray_cluster = _joined_ray(address, name) if address else _private_ray(settings)
        is_alive = stack.enter_context(ray_cluster)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has set its own
        device, _ = find_device(settings.device, _is_in_cluster)
        settings = settings.model_copy(update={"device": device})
        check_resources(settings)
        application = build_application(settings, api_keys, endpoint)
        target = serve.RunTarget(application, name, route_prefix=None)
        serve.run_many([target], wait_for_applications_running=False)
        _wait_until_ready(name, endpoint.from_here, api_keys)
        logger.info("serving %s on %s at %s", settings.model_name, settings.device, endpoint.url)
        _wait_for_signal(is_alive)
        logger.info("stopping: open requests have %g s to finish", settings.drain_timeout_s)
        _delete(name)


@contextmanager
def _private_ray(settings: ServerSettings) -> Iterator[IsAlive]:
    num_ranks = settings.workers * settings.tensor_parallel_size
    num_processes = num_ranks + settings.ingress_replicas + 2  # the scheduler, Serve's controller
    with embedded_ray(_local_resources(settings), num_processes) as is_alive:
        # The controller would print a failed start's traceback, where one line says it all.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
        yield is_alive


def _local_resources(settings: ServerSettings) -> dict[str, int]:
    num_ranks = (settings.max_workers or settings.workers) * settings.tensor_parallel_size
    name, plugin = find_device(settings.device)
    if not plugin.ray_resource:
        return {"CPU": num_ranks}
    plugin.prepare()  # refuses a broken installation before Ray starts
    if (count := plugin.count()) < num_ranks:
        shortage = f"these settings need {num_ranks} {name} card(s), and this machine has {count}"
        problems = [finding.problem for finding in plugin.examine() if finding.problem]
        raise StartupError(": ".join([shortage, *problems[:1]]))
    return {plugin.ray_resource: count}


@contextmanager
def _joined_ray(address: str, name: str) -> Iterator[IsAlive]:
    if "://" in address:
        raise StartupError("--address takes HOST:PORT or auto: run this on a node of the cluster")
    try:
        # Serve would forward the logs of every application, not just of this one.
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"cannot join Ray at {address}: {error}") from None
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if name in serve.status().applications:
            raise StartupError(
                f"the cluster has an application named {name!r}: choose another --name"
            )
        if not _has_serve():
            serve.start(proxy_location="Disabled")
            stack.callback(lambda: serve.status().applications or serve.shutdown())
        stack.callback(_delete, name)
        yield lambda: name in serve.status().applications


def _has_serve() -> bool:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return any(actor["namespace"] == SERVE_NAMESPACE for actor in actors)


def _is_in_cluster(plugin: DevicePlugin) -> bool:
    return not plugin.ray_resource or plugin.ray_resource in ray.cluster_resources()


def _wait_until_ready(name: str, endpoint: Endpoint, api_keys: Sequence[str]) -> None:
    shown, shown_at = "", 0.0
    while not (_is_running(name) and _get(endpoint, "/health", api_keys) is not None):
        if time.monotonic() - shown_at > _PROGRESS_PERIOD_S:
            workers = json.loads(_get(endpoint, "/status", api_keys) or "{}").get("workers", [])
            line = "; ".join(_describe(w["progress"]) for w in workers if w.get("progress"))
            if line and line != shown:
                logger.info("%s", line)
            shown, shown_at = line, time.monotonic()
        time.sleep(_POLL_S)


def _is_running(name: str) -> bool:
    application = serve.status().applications[name]
    messages = [deployment.message for deployment in application.deployments.values()]
    if readable := _READABLE_ERROR.search("\n".join(messages)):
        raise StartupError(readable[1].strip())
    if application.status == "DEPLOY_FAILED":
        raise StartupError("\n".join(filter(None, [application.message, *messages])))
    return application.status == "RUNNING"


def _get(endpoint: Endpoint, path: str, api_keys: Sequence[str]) -> bytes | None:
    headers = {"Authorization": f"Bearer {api_keys[0]}"} if api_keys else {}
    with suppress(OSError), closing(http.client.HTTPConnection(*endpoint, timeout=5)) as server:
        server.request("GET", path, headers=headers)
        if (response := server.getresponse()).status == 200:
            return response.read()
    return None


def _describe(progress: dict[str, Any]) -> str:
    left = f", {progress['seconds_left']:.0f} s left" if progress["seconds_left"] else ""
    return f"{progress['stage']} {progress['done'] / max(progress['total'], 1):.0%}{left}"


def _wait_for_signal(is_alive: IsAlive) -> None:
    with suppress(KeyboardInterrupt):
        while is_alive():
            time.sleep(_WATCH_PERIOD_S)
        raise SystemExit("error: Ray has died, or the application was deleted")


def _delete(name: str) -> None:
    serve.delete(name, _blocking=False)  # its own wait is slow, and gives up after a minute
    while name in serve.status().applications:
        time.sleep(_POLL_S)
