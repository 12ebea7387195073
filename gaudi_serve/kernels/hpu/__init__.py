"""Intel Gaudi: the portable kernels with the bridge's fused ops, compiled for each bucket."""

from typing import TYPE_CHECKING

from gaudi_serve.kernels.hpu.cards import count_cards
from gaudi_serve.kernels.hpu.environment import examine, prepare
from gaudi_serve.kernels.registry import DevicePlugin

if TYPE_CHECKING:
    from gaudi_serve.kernels.interface import Device


def _load() -> "type[Device]":
    from gaudi_serve.kernels.hpu.device import HpuDevice

    return HpuDevice


plugin = DevicePlugin(
    _load, count=count_cards, rank=0, ray_resource="HPU", prepare=prepare, examine=examine
)
