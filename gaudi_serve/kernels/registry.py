"""Finds devices through the `gaudi_serve.devices` entry point, without importing torch."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from gaudi_serve.kernels.interface import Device

ENTRY_POINT_GROUP = "gaudi_serve.devices"


class DeviceError(Exception):
    """A device cannot run here, or not with these options. The message gives the cure."""


class Finding(NamedTuple):
    """A line of `gaudi-serve doctor`."""

    name: str
    value: str
    problem: str | None = None  # the cause and the cure


@dataclass(frozen=True)
class DevicePlugin:
    """What an entry point names. Its module is imported before torch, and must not import it."""

    load: Callable[[], "type[Device]"]
    count: Callable[[], int] = lambda: 1  # how many this machine has
    rank: int | None = None  # `auto` takes the lowest that is present, and never None
    ray_resource: str | None = None  # a worker asks Ray for one of these
    prepare: Callable[[], None] = lambda: None  # sets the environment, before torch is imported
    examine: Callable[[], list[Finding]] = list  # without opening a card


def find_device(
    name: str, is_present: Callable[[DevicePlugin], bool] = lambda plugin: plugin.count() > 0
) -> tuple[str, DevicePlugin]:
    """The device of that name, or for `auto` the best one that is present, with its name."""
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name in installed.names:
        return name, installed[name].load()
    if name != "auto":
        choices = ", ".join(["auto", *sorted(installed.names)])
        raise DeviceError(f"there is no device {name!r}: choose one of {choices}")
    plugins = {entry.name: entry.load() for entry in installed}
    ranked = sorted((p.rank, name) for name, p in plugins.items() if p.rank is not None)
    best = next(name for _, name in ranked if is_present(plugins[name]))
    return best, plugins[best]
