"""A private Ray cluster, which talks to nothing but this machine's loopback."""

import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from gaudi_serve.errors import StartupError

_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray takes: no token passes through it

# Looking for these, Ray would import Gaudi's bridge, or ask Google's metadata server.
_UNDETECTED = {"HPU": 0, "TPU": 0}
_SERVE_WARNING = "ignore:This API is deprecated"  # which Serve's controller causes itself

_SYSTEM_CONFIG: dict[str, Any] = {
    "preload_python_modules": ["ray.serve"],
    # The rest keeps idle Ray processes from taking the model's CPU time.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 1000,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
    "report_worker_backlog_interval_ms": 10_000,
    "raylet_check_gc_period_milliseconds": 10_000,
    "local_fs_monitor_interval_ms": 10_000,
    "object_manager_timer_freq_ms": 1000,
    "kill_idle_workers_interval_ms": 2000,
    "memory_monitor_refresh_ms": 1000,
}
# Serve's controller takes a twentieth of a core at its usual pace, which only a CPU's model misses.
_SLOW_CONTROLLER = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5"}


def offline_environment(folder: Path) -> dict[str, str]:
    """What keeps a Ray head from reporting usage and from asking cloud metadata who it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # Ray asks only if HOME has none
    return {
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }


def confine_ray() -> None:
    """Set what Ray reads when it is imported. Call this first."""
    assert "ray" not in sys.modules, "Ray was imported before it could be confined"
    for inherited in "RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN_PATH":
        os.environ.pop(inherited, None)
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # the node's address is loopback, on Linux too
        # Every replica opens a gRPC port on all interfaces, which only a token guards.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_DISABLE_WORKER_LOG_PREFIX="1",
        RAY_DEDUP_LOGS="0",
        RAY_worker_niceness="0",  # by default any other process could starve the model
        RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS="1",
        # Nothing collects Ray's own figures here.
        RAY_SERVE_METRICS_EXPORT_INTERVAL_MS="600000",
        REPORTER_UPDATE_INTERVAL_MS="600000",
        RAY_LOG_MONITOR_MANY_FILES_THRESHOLD="0",  # look for new log files less often
        PYTHONWARNINGS=",".join(filter(None, [_SERVE_WARNING, os.environ.get("PYTHONWARNINGS")])),
    )


@contextmanager
def embedded_ray(resources: dict[str, int], num_processes: int) -> Iterator[Callable[[], bool]]:
    """Start Ray, after `confine_ray`, and connect. Yields a test of whether it is alive.

    Its processes never outlive this one.
    """
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    from gaudi_serve.actors.resources import as_options

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "call confine_ray first"

    # `ray.init` would also start an autoscaler and a dashboard, and wait a second for them.
    class Head(Node):
        def start_api_server(self, **_: object) -> None:
            self._webui_url = ""

    # Ray starts a process for each CPU ahead of need, and these import Serve meanwhile.
    num_cpus = max(num_processes, resources.get("CPU", 0))
    with tempfile.TemporaryDirectory(prefix="gaudi-serve-", ignore_cleanup_errors=True) as folder:
        parameters = RayParams(
            **as_options(_UNDETECTED | resources | {"CPU": num_cpus}),
            _system_config=_SYSTEM_CONFIG,
            object_store_memory=_OBJECT_STORE_BYTES,
            no_monitor=True,
            dashboard_agent_listen_port=0,
            temp_dir=folder,
            plasma_store_socket_name=f"{folder}/store",  # a socket's path must be short
            raylet_socket_name=f"{folder}/raylet",
            # Replicas get the user's own home, with its model cache and token.
            env_vars={"HOME": str(Path.home())},
        )
        pace = _SLOW_CONTROLLER if "CPU" in resources else {}
        try:
            with mock.patch.dict(os.environ, offline_environment(Path(folder)) | pace):
                head = Head(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        except Exception as error:  # Ray raises no narrower kind, as when a busy machine times out
            raise StartupError(f"Ray did not start: {error}") from None
        try:
            with chdir(folder):  # Ray puts the working directory on every replica's import path
                ray.init(address=head.address, logging_level=logging.ERROR)
            yield lambda: not head.dead_processes()
        finally:
            ray.shutdown()
            head.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
