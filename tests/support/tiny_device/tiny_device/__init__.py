"""A device in a package of its own. This module is imported before torch, and leaves it alone."""

from gaudi_serve.kernels.registry import DevicePlugin


def load():
    from tiny_device.device import TinyDevice

    return TinyDevice


plugin = DevicePlugin(load)
