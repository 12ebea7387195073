"""Opens a card, and reports its memory and its compiles."""

import os
from types import ModuleType
from typing import ClassVar

import torch
import torch._dynamo

from gaudi_serve.kernels.hpu.cards import MODULE_ID, VISIBLE_MODULES, Card, choose_card
from gaudi_serve.kernels.hpu.environment import LAZY_MODE_REFUSAL, use_recipe_cache
from gaudi_serve.kernels.interface import Batch, DeviceCounters, DeviceOptions, Shape
from gaudi_serve.kernels.portable.accelerator import Accelerator
from gaudi_serve.kernels.portable.device import Model
from gaudi_serve.kernels.portable.kernels import PortableKernels
from gaudi_serve.kernels.registry import DeviceError

_MAX_GRAPHS = 100_000  # past its limit, which is 8 by default, torch would run a function eagerly


class HpuDevice(Accelerator):
    collective_backend: ClassVar[str] = "hccl"
    default_block_size: ClassVar[int] = 128

    def __init__(self, options: DeviceOptions) -> None:
        self._hpu = _open_card(options)
        self._hpu.reset_peak_memory_stats()
        self._counters_at_start = self._count()
        super().__init__(options)

    def open_kernels(self) -> PortableKernels:
        # Importing it loads the bridge, which must wait until a card is chosen.
        from gaudi_serve.kernels.hpu.kernels import HpuKernels

        return HpuKernels(self.options)

    def forward(self, model: Model, batch: Batch, shape: Shape) -> torch.Tensor:
        # Set here, since each thread has its own.
        torch._dynamo.config.recompile_limit = _MAX_GRAPHS
        torch._dynamo.config.accumulated_recompile_limit = _MAX_GRAPHS
        return super().forward(model, batch, shape)

    def measure_memory(self) -> tuple[int, int]:
        self._hpu.synchronize()
        stats = self._hpu.memory_stats()
        return stats["Limit"], max(stats["MaxInUse"], stats["InUse"])

    def counters(self) -> DeviceCounters:
        pairs = zip(self._count(), self._counters_at_start, strict=True)
        return DeviceCounters(*(now - before for now, before in pairs))

    def _count(self) -> DeviceCounters:
        """Both compilers count: a trace takes seconds even when its recipe is on disk."""
        recipes, fallbacks = (
            dict(self._hpu.metrics.metric_global(name).stats())["TotalNumber"]
            for name in ("graph_compilation", "cpu_fallback")
        )
        traces = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return DeviceCounters(traces + recipes, fallbacks)


def _open_card(options: DeviceOptions) -> ModuleType:
    card = choose_card(options.rank)
    if VISIBLE_MODULES in os.environ and card.module_id.isdigit():  # or else any free one will do
        os.environ[VISIBLE_MODULES] = os.environ[MODULE_ID] = card.module_id
    use_recipe_cache(card, repr(options))
    try:
        from habana_frameworks.torch import hpu
        from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu
        from habana_frameworks.torch.utils.internal import is_lazy
    except (ImportError, OSError, AssertionError) as error:
        raise DeviceError(
            f"Gaudi's bridge does not load ({error}): "
            "use Intel's image with its own torch, and see `gaudi-serve doctor`"
        ) from None
    if is_lazy():
        raise DeviceError(f"{LAZY_MODE_REFUSAL} before anything imports the bridge")
    if options.num_ranks > 1:
        initialize_distributed_hpu(options.num_ranks, options.rank, options.rank)
    try:
        hpu.init()
    except RuntimeError as error:
        raise DeviceError(_explain_refusal(card, error)) from None
    return hpu


def _explain_refusal(card: Card, error: RuntimeError) -> str:
    if card.is_busy:
        return (
            f"Gaudi module {card.module_id} is busy: end the process that `hl-smi` shows on it, "
            f"or list only free cards in {VISIBLE_MODULES}"
        )
    reason = str(error).partition("\n")[0]
    return f"Gaudi module {card.module_id} cannot be opened ({reason}): see `gaudi-serve doctor`"
