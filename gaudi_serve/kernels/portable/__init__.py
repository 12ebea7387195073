"""Kernels in plain torch with static shapes: the accelerators' base, and every device's oracle."""

from typing import TYPE_CHECKING

from gaudi_serve.kernels.registry import DevicePlugin

if TYPE_CHECKING:
    from gaudi_serve.kernels.interface import Device


def _load() -> "type[Device]":
    from gaudi_serve.kernels.portable.device import PortableDevice

    return PortableDevice


plugin = DevicePlugin(_load)
