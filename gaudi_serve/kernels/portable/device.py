"""The device that pads each batch to its bucket. HPU and CUDA add a graph for each bucket."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.host import spare_host_bytes
from gaudi_serve.kernels.interface import Batch, DeviceCounters, DeviceOptions, HeadWeights, Shape
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.kernels import PortableKernels
from gaudi_serve.kernels.portable.padding import PaddedBatch, pad_batch
from gaudi_serve.kernels.portable.sampler import PendingGroup, Sampler
from gaudi_serve.kernels.sampling import SampleRows, Samples

Model = Callable[[PaddedBatch], Tensor]


class Hidden(NamedTuple):
    states: Tensor  # of one shape for all buckets, so that they share the sampler's graphs
    output_tokens: NDArray[np.int32]


class PortableDevice:
    static_shapes: ClassVar[bool] = True
    compiles_shapes: ClassVar[bool] = False
    collective_backend: ClassVar[str] = "gloo"
    default_block_size: ClassVar[int] = 32
    default_max_num_batched_tokens: ClassVar[int] = 256
    default_cache_bytes: int | None = 4 * 2**30
    num_free_rows = 1
    sampler_widths: ClassVar[tuple[int, ...]] = (1, 2, 4, 8, 16, 32)

    def __init__(self, options: DeviceOptions) -> None:
        self.options = options
        self.kernels = self.open_kernels()
        self.backend = self.kernels.backend
        self.sampler = Sampler(self.backend, self.sampler_widths)
        self._pad_rows = self.backend.compile(_pad_rows)

    def open_kernels(self) -> PortableKernels:
        return PortableKernels(Backend(self.options, torch.device("cpu")))

    @torch.inference_mode()
    def run(self, model: Model, batch: Batch, shape: Shape | None) -> Hidden:
        assert shape is not None
        most_tokens = max(self.options.max_num_batched_tokens, self.options.max_num_seqs)
        states = self._pad_rows(self.forward(model, batch, shape), most_tokens)
        return Hidden(states, batch.output_tokens)

    def forward(self, model: Model, batch: Batch, shape: Shape) -> Tensor:
        return model(pad_batch(batch, shape, self.options.block_size, self.backend.upload))

    @torch.inference_mode()
    def sample(self, hidden: Hidden, head: HeadWeights, rows: SampleRows) -> list[PendingGroup]:
        return self.sampler.start(hidden.states, hidden.output_tokens, head, rows)

    def fetch(self, pending: Sequence[list[PendingGroup]]) -> list[Samples]:
        return self.sampler.fetch(pending)

    def spare_memory_bytes(self) -> int:
        return spare_host_bytes(self.options.num_ranks)

    def counters(self) -> DeviceCounters:
        return DeviceCounters()


def _pad_rows(x: Tensor, num_rows: int) -> Tensor:
    x = x[:num_rows]  # a bucket may be larger than any batch
    return F.pad(x, (0, 0, 0, num_rows - x.shape[0]))
