"""The three deployments, and the defaults of Serve's that they override."""

from collections.abc import Sequence
from typing import Any

import ray
from ray import serve

from gaudi_serve.actors.resources import actor_options, rank_resource
from gaudi_serve.actors.scheduler import SchedulerReplica
from gaudi_serve.actors.worker import WorkerReplica
from gaudi_serve.cluster.api_keys import KEY_VARIABLE, keys_in_environment
from gaudi_serve.cluster.autoscaling import autoscaling_config
from gaudi_serve.cluster.ingress import IngressReplica
from gaudi_serve.cluster.listening import Endpoint
from gaudi_serve.config import ServerSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.registry import find_device

_UNLIMITED = 10**9  # or Serve would queue requests where the scheduler cannot see them
_HEALTH_CHECK_PERIOD_S = 2
_TIME_TO_EXIT_S = 5  # after the drain
_HEAD = "__internal_head__"  # streams live there, so that they survive the loss of any other node


def build_from_args(args: dict[str, Any]) -> serve.Application:
    if "api_key" in args:
        raise StartupError(
            "'api_key' is refused in a Serve config, which Serve shows to anyone who asks: "
            f"set {KEY_VARIABLE} or 'api_key_file'"
        )
    settings = ServerSettings.parse(args)
    if settings.device == "auto":
        raise StartupError("a Serve config must name its 'device': it is read on another node")
    if ray.is_initialized():
        check_resources(settings)
    return build_application(settings, keys_in_environment())


def check_resources(settings: ServerSettings) -> None:
    resource = rank_resource(settings)
    needed = settings.workers * settings.tensor_parallel_size
    present = ray.cluster_resources().get(resource, 0)
    if present < needed and not settings.wait_for_cards:
        raise StartupError(
            f"'device' {settings.device} with 'workers' {settings.workers} and "
            f"'tensor_parallel_size' {settings.tensor_parallel_size} needs {needed} {resource}, "
            f"but the Ray cluster has {present:g}; if more nodes will join, set 'wait_for_cards'"
        )


def build_application(
    settings: ServerSettings,
    api_keys: Sequence[str],
    endpoint: Endpoint | None = None,
    worker_class: type[WorkerReplica] = WorkerReplica,
) -> serve.Application:
    """With an endpoint, the ingress listens there itself, on this node, without the proxy."""
    find_device(settings.device)
    common: dict[str, Any] = {
        "max_ongoing_requests": _UNLIMITED,
        "health_check_period_s": _HEALTH_CHECK_PERIOD_S,
        "health_check_timeout_s": settings.stall_timeout_s,
        "graceful_shutdown_timeout_s": settings.drain_timeout_s + _TIME_TO_EXIT_S,
        "graceful_shutdown_wait_loop_s": 0.1,
        "logging_config": {"enable_access_log": False, "log_level": "ERROR"},
    }
    scheduler = serve.deployment(
        SchedulerReplica, name="Scheduler", ray_actor_options=_on_node(_HEAD), **common
    ).bind(settings)
    workers = serve.deployment(
        worker_class, name="Worker", **_worker_options(settings), **common
    ).bind(settings, scheduler)
    if not endpoint:
        # The proxy drains the ingress, which is not told and so cannot end streams with an error.
        # It must stay until those that are left without a worker have timed out by themselves.
        common["graceful_shutdown_timeout_s"] += settings.worker_wait_timeout_s
    return serve.deployment(
        serve.ingress()(IngressReplica),
        name="Ingress",
        num_replicas=settings.ingress_replicas,
        ray_actor_options=_on_node(ray.util.get_node_ip_address() if endpoint else _HEAD),
        **common,
    ).bind(settings, api_keys, endpoint, scheduler, workers)


def _on_node(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "resources": {f"node:{node}": 0.001}}


def _worker_options(settings: ServerSettings) -> dict[str, Any]:
    options: dict[str, Any] = {"ray_actor_options": actor_options(settings)}
    if settings.max_workers:
        options["autoscaling_config"] = autoscaling_config(settings)
    else:
        options["num_replicas"] = settings.workers
    if (num_ranks := settings.tensor_parallel_size) > 1:
        options["placement_group_bundles"] = [{rank_resource(settings): 1}] * num_ranks
        options["placement_group_strategy"] = "STRICT_PACK"
    return options
