"""The device: it records the model at its first batch, and replays that for every later one."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from gaudi_serve.kernels.cpu.inputs import MAX_SPAN, Inputs
from gaudi_serve.kernels.cpu.native.compiler import compiled
from gaudi_serve.kernels.cpu.numbers import BFLOAT16
from gaudi_serve.kernels.cpu.operations import CpuKernels
from gaudi_serve.kernels.cpu.recording import Activations, Hidden, Recording, Replay
from gaudi_serve.kernels.cpu.sampler import Head
from gaudi_serve.kernels.host import spare_host_bytes, usable_cores
from gaudi_serve.kernels.interface import Batch, DeviceCounters, DeviceOptions, Shape
from gaudi_serve.kernels.registry import DeviceError
from gaudi_serve.kernels.sampling import SampleRows, Samples


class CpuDevice:
    static_shapes: ClassVar[bool] = False
    compiles_shapes: ClassVar[bool] = False
    collective_backend: ClassVar[str] = "gloo"
    default_block_size: ClassVar[int] = 64
    default_max_num_batched_tokens: ClassVar[int] = 512

    def __init__(self, options: DeviceOptions) -> None:
        if options.block_size > MAX_SPAN:
            raise DeviceError(
                f"the cpu device takes a block_size of up to {MAX_SPAN}, not {options.block_size}"
            )
        self.kernels = CpuKernels(options)
        self._inputs = Inputs.empty(options, self.kernels.max_rows)
        self._latest: Hidden | None = None
        self._replay: Replay | None = None
        self._num_allocations = 0

    @property
    def default_cache_bytes(self) -> int:
        """All of it is resident, and more cores serve more requests at once."""
        return min(usable_cores() * 2**29, 4 * 2**30)

    @property
    def num_free_rows(self) -> int:
        """As many as a core multiplies while it reads the weights, if it has memory to itself."""
        return 8 if self.kernels.operand is BFLOAT16 else 2

    def run(
        self, model: Callable[[Recording], Activations], batch: Batch, shape: Shape | None = None
    ) -> Hidden:
        self.fetch([])
        kernels, replay = self.kernels, self._replay
        if not replay or replay.model != model or self._num_allocations != kernels.num_allocations:
            replay = self._replay = Replay(model, self._inputs, kernels.operand)
            self._num_allocations = kernels.num_allocations
        self._latest = Hidden(replay, self._inputs.fill(batch, with_adapters=kernels.has_adapters))
        return self._latest

    def sample(self, hidden: Hidden, head: Head, rows: SampleRows) -> Samples:
        return head.sample(hidden, rows)

    def fetch(self, pending: Sequence[Samples]) -> list[Samples]:
        if self._latest:
            self._latest.wait()
        return list(pending)

    def spare_memory_bytes(self) -> int:
        return spare_host_bytes(self.kernels.options.num_ranks)

    def counters(self) -> DeviceCounters:
        return DeviceCounters(num_compiles=compiled.cache_info().misses)
