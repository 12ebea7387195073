"""What the devices that compile have in common: a warm sampler, and memory that is measured."""

from typing import ClassVar

import torch

from gaudi_serve.kernels.interface import HeadWeights
from gaudi_serve.kernels.portable.device import Hidden, PortableDevice
from gaudi_serve.kernels.portable.sampler import PendingGroup
from gaudi_serve.kernels.sampling import SampleRows

_RESERVE = 0.05  # of the card, for the graphs that are yet to be compiled and for fragmentation
_GRAINS = 256


class Accelerator(PortableDevice):
    compiles_shapes: ClassVar[bool] = True
    default_max_num_batched_tokens: ClassVar[int] = 2048
    default_cache_bytes: int | None = None
    sampler_widths: ClassVar[tuple[int, ...]] = (1, 8, 32, 128)

    _is_sampler_warm = False

    @torch.inference_mode()
    def sample(self, hidden: Hidden, head: HeadWeights, rows: SampleRows) -> list[PendingGroup]:
        if not self._is_sampler_warm:  # the first call is warm-up's, before memory is measured
            self.sampler.warm_up(hidden.states, head)
            self._is_sampler_warm = True
        return super().sample(hidden, head, rows)

    def measure_memory(self) -> tuple[int, int]:
        """The bytes that this process may use, and the most that it has used."""
        raise NotImplementedError

    def spare_memory_bytes(self) -> int:
        limit, peak = self.measure_memory()
        # Graphs are compiled for the cache's size. Rounding keeps it from one start to the next.
        grain = limit // _GRAINS
        return int(limit * (1 - _RESERVE) - peak) // grain * grain
