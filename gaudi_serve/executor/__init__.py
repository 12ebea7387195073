"""What a worker owns: a model on a device, its KV cache, and the state of the running requests."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gaudi_serve.config import EngineSettings
from gaudi_serve.kernels.registry import find_device
from gaudi_serve.messages import Progress

if TYPE_CHECKING:
    from gaudi_serve.executor.executor import Executor
    from gaudi_serve.executor.runner import Runner


def open_executor(
    settings: EngineSettings,
    on_progress: Callable[[Progress], None] = lambda _: None,
    rendezvous: Path | None = None,
) -> "Executor":
    """Load and warm up a model. Call this before anything imports torch.

    With tensor parallelism this is rank 0, and the others `follow` the same `rendezvous`, a path
    on this node that does not exist yet.
    """
    runner = _open_runner(settings, 0, rendezvous, on_progress)
    from gaudi_serve.executor.executor import Executor

    return Executor(runner)


def follow(settings: EngineSettings, rank: int, rendezvous: Path) -> None:
    """Compute this rank's share of each forward pass, until rank 0 closes."""
    _open_runner(settings, rank, rendezvous, lambda _: None).follow()


def _open_runner(
    settings: EngineSettings,
    rank: int,
    rendezvous: Path | None,
    on_progress: Callable[[Progress], None],
) -> "Runner":
    _, plugin = find_device(settings.device)
    plugin.prepare()
    from gaudi_serve.executor.runner import Runner

    return Runner(settings, plugin.load(), rank, rendezvous, on_progress)
