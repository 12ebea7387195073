"""The processes that make up one worker: rank 0, which is the replica, and its followers."""

import asyncio
import tempfile
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gaudi_serve.actors.cores import share_cores
from gaudi_serve.actors.resources import actor_options, check_card
from gaudi_serve.config import ServerSettings
from gaudi_serve.executor import follow
from gaudi_serve.kernels.registry import find_device
from gaudi_serve.logs import set_up_logging


class Follower:
    def run(self, settings: ServerSettings, rank: int, rendezvous: Path) -> None:
        set_up_logging(settings.log_format, settings.log_level)
        _settle_in(settings)
        follow(settings, rank, rendezvous)


class Ranks:
    """Starts the followers in the replica's placement group. They die with the replica."""

    def __init__(self, settings: ServerSettings) -> None:
        _settle_in(settings)
        self.rendezvous: Path | None = None
        self._followers: list[Any] = []
        self._ends: list[asyncio.Future[Any]] = []
        if settings.tensor_parallel_size > 1:
            self._folder = tempfile.TemporaryDirectory(prefix="gaudi-ranks-")
            self.rendezvous = Path(self._folder.name, "rendezvous")
        for rank in range(1, settings.tensor_parallel_size):
            group: Any = ray.util.get_current_placement_group()
            place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
            options = actor_options(settings) | {"scheduling_strategy": place}
            follower: Any = ray.remote(Follower).options(**options).remote()
            self._followers.append(follower)
            self._ends.append(
                asyncio.ensure_future(follower.run.remote(settings, rank, self.rendezvous))
            )

    async def unless_one_fails[T](self, start: Awaitable[T]) -> T:
        """Rank 0 would wait in vain for a follower that has failed."""
        started: asyncio.Future[Any] = asyncio.ensure_future(start)
        done, _ = await asyncio.wait([started, *self._ends], return_when=asyncio.FIRST_COMPLETED)
        return started.result() if started.done() else done.pop().result()

    async def watch(self) -> None:
        """Raises when a follower dies."""
        await asyncio.gather(*self._ends)


def _settle_in(settings: ServerSettings) -> None:
    if resource := find_device(settings.device)[1].ray_resource:
        check_card(resource)
    else:
        context = ray.get_runtime_context()
        share_cores(Path(context.get_temp_dir(), f"gaudi-cores-{context.get_node_id()}"))
