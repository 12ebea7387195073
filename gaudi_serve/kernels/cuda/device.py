"""Captures the model once for each of a few sizes, and replays the least that holds a batch.

The kernels read true lengths, so a graph serves any contexts, and prompts beside decodes.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gaudi_serve.kernels.cuda.gpu import open_gpu
from gaudi_serve.kernels.cuda.inputs import Layout
from gaudi_serve.kernels.cuda.kernels import CudaKernels
from gaudi_serve.kernels.cuda.sampler import FusedSampler
from gaudi_serve.kernels.cuda.tiling import NO_ATTENTION, choose_tiling
from gaudi_serve.kernels.interface import Activations, Batch, DeviceCounters, DeviceOptions, Shape
from gaudi_serve.kernels.portable.accelerator import Accelerator
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.device import Hidden

Model = Callable[[Activations], Tensor]

_NONE = np.zeros(0, np.int32)
_ONLY_PADDING = Batch(_NONE, _NONE, _NONE, _NONE, np.zeros(1, np.int32), _NONE.reshape(0, 1), _NONE)


class CudaBackend(Backend):
    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)


class Graph(NamedTuple):
    layout: Layout
    recording: torch.cuda.CUDAGraph


class CudaDevice(Accelerator):
    static_shapes: ClassVar[bool] = False
    collective_backend: ClassVar[str] = "nccl"
    default_block_size: ClassVar[int] = 128
    sampler_type = FusedSampler
    kernels: CudaKernels

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        self._sizes = graph_sizes(options.max_num_batched_tokens)
        self._graphs: dict[int, Graph] = {}
        self._captured: object = None  # the model and the caches whose addresses the graphs hold
        self._num_captures = 0

    def open_kernels(self) -> CudaKernels:
        return CudaKernels(CudaBackend(self.options, open_gpu(self.options)))

    @torch.inference_mode()
    def run(self, model: Model, batch: Batch, shape: Shape | None) -> Hidden:
        current = (model, [attention.keys for attention in self.kernels.attentions])
        if current != self._captured:
            self._capture_all(model)
            self._captured = current
        graph = self._graphs[self._sizes[bisect_left(self._sizes, len(batch.token_ids))]]
        graph.layout.fill(self._buffer, batch)
        graph.recording.replay()
        return Hidden(self._output, batch.output_tokens)

    def measure_memory(self) -> tuple[int, int]:
        device = self.backend.device
        free_bytes, _ = torch.cuda.mem_get_info(device)
        limit = free_bytes + torch.cuda.memory_reserved(device)
        return limit, torch.cuda.max_memory_reserved(device)

    def counters(self) -> DeviceCounters:
        return DeviceCounters(num_compiles=self._num_captures)

    def _capture_all(self, model: Model) -> None:
        """Largest first, so that the smaller ones reuse its memory. They share their output."""
        self._graphs.clear()
        layouts = {size: self._layout(size) for size in reversed(self._sizes)}
        self._buffer = self.backend.zeros((max(x.size for x in layouts.values()),), torch.int32)
        pool = torch.cuda.graph_pool_handle()
        for size, layout in layouts.items():
            layout.fill(self._buffer, _ONLY_PADDING)
            inputs = layout.view(self._buffer)
            hidden = model(inputs)  # libraries set themselves up here, which cannot be captured
            if not self._graphs:
                self._output = hidden
            recording = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread makes calls that would spoil a capture in the default mode.
            with torch.cuda.graph(recording, pool, capture_error_mode="thread_local"):
                self._output[:size] = model(inputs)
            self._graphs[size] = Graph(layout, recording)
            self._num_captures += 1

    def _layout(self, size: int) -> Layout:
        """The layers of a model all have the same heads."""
        spec = next((attention.spec for attention in self.kernels.attentions), NO_ATTENTION)
        count = torch.cuda.get_device_properties(self.backend.device).multi_processor_count
        return Layout(self.options, size, choose_tiling(spec, self.options, size, count))


def graph_sizes(most: int) -> list[int]:
    """Padding is at most 15 tokens, which cost next to nothing, or else an eighth of a pass."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        sizes.append(min(size + max(min(size, 16), 2 ** size.bit_length() // 16), most))
    return sizes
