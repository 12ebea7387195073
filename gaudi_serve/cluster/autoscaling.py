"""How many workers to run. They get no Serve requests, so Serve's own policy would see no load."""

import math
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

    from gaudi_serve.config import ServerSettings

_TARGET_USE = 0.9
_LONGEST_QUEUE_WAIT_S = 2


def autoscaling_config(settings: "ServerSettings") -> dict[str, Any]:
    return {
        "min_replicas": settings.workers,
        "max_replicas": settings.max_workers,
        "upscale_delay_s": settings.scale_up_delay_s,
        "downscale_delay_s": settings.scale_down_delay_s,
        "metrics_interval_s": 1,
        "look_back_period_s": 5,
        "policy": {"policy_function": policy},
    }


def policy(context: "AutoscalingContext") -> tuple[int, dict[str, Any]]:
    """Serve applies the bounds and the delays to what this returns."""
    reports = context.aggregated_metrics or {}
    if not reports.get("demand"):
        return context.target_num_replicas, {}
    # Each worker reports the cluster's figures. Demand counts seats or KV blocks, in workers.
    wanted = math.ceil(fmean(reports["demand"].values()) / _TARGET_USE)
    if fmean(reports["queue_wait_s"].values()) > _LONGEST_QUEUE_WAIT_S:
        wanted = max(wanted, context.current_num_replicas + 1)
    return max(wanted, 1), {}
