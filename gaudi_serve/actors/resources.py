"""What each rank of a worker asks Ray for."""

from typing import Any

import ray

from gaudi_serve.config import ServerSettings
from gaudi_serve.errors import StartupError
from gaudi_serve.kernels.registry import find_device


def rank_resource(settings: ServerSettings) -> str:
    """One of these for each rank. A CPU only places it: `cores` divides the node's."""
    return find_device(settings.device)[1].ray_resource or "CPU"


def as_options(amounts: dict[str, int]) -> dict[str, Any]:
    """Resources as Ray's keyword arguments spell them."""
    custom = dict(amounts)
    return {"num_cpus": custom.pop("CPU", 0), "num_gpus": custom.pop("GPU", 0), "resources": custom}


def actor_options(settings: ServerSettings) -> dict[str, Any]:
    return as_options({rank_resource(settings): 1})


def check_card(resource: str) -> None:
    if not ray.get_runtime_context().get_accelerator_ids().get(resource):
        raise StartupError(
            f"Ray gave this worker no {resource}: `ray_actor_options` in a Serve config replaces "
            f"the request for one, so it must ask for {resource} itself"
        )
