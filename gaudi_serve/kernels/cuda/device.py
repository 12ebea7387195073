"""Captures each bucket's forward pass once, and replays it on buffers that stay in place."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_serve.kernels.interface import AttentionSpec, Batch, DeviceCounters, DeviceOptions, Shape
from gaudi_serve.kernels.portable.accelerator import Accelerator
from gaudi_serve.kernels.portable.attention import Cache
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.portable.device import Model
from gaudi_serve.kernels.portable.kernels import PortableKernels
from gaudi_serve.kernels.portable.padding import PaddedBatch, pad_batch
from gaudi_serve.kernels.registry import DeviceError


class CudaBackend(Backend):
    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, spec: AttentionSpec
    ) -> Tensor:
        # The memory-efficient kernel takes a mask, but not grouped heads.
        k, v = (x.repeat_interleave(spec.num_heads // spec.num_kv_heads, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=spec.scale)


class Graph(NamedTuple):
    inputs: PaddedBatch
    recording: torch.cuda.CUDAGraph
    output: Tensor


class CudaDevice(Accelerator):
    collective_backend: ClassVar[str] = "nccl"
    default_block_size: ClassVar[int] = 128

    def __init__(self, options: DeviceOptions) -> None:
        super().__init__(options)
        self._graphs: dict[Shape, Graph] = {}
        self._captured: tuple[Model, list[Cache]] | None = None  # whose addresses the graphs hold
        self._output: Tensor | None = None  # shared, so that a graph keeps no memory of its own
        self._num_captures = 0

    def open_kernels(self) -> PortableKernels:
        return PortableKernels(CudaBackend(self.options, open_gpu(self.options.rank)))

    def forward(self, model: Model, batch: Batch, shape: Shape) -> Tensor:
        current = (model, [attention.keys for attention in self.kernels.attentions])
        if current != self._captured:
            self._graphs.clear()
            self._captured, self._output = current, None
            self._pool = torch.cuda.graph_pool_handle()
        if shape not in self._graphs:
            inputs = pad_batch(batch, shape, self.options.block_size, self.backend.upload)
            self._graphs[shape] = self._capture(model, inputs)

        graph = self._graphs[shape]
        new = pad_batch(batch, shape, self.options.block_size, torch.from_numpy)
        for buffer, values in zip(_tensors(graph.inputs), _tensors(new), strict=True):
            buffer.copy_(values, non_blocking=True)
        graph.recording.replay()
        return graph.output

    def measure_memory(self) -> tuple[int, int]:
        device = self.backend.device
        free_bytes, _ = torch.cuda.mem_get_info(device)
        limit = free_bytes + torch.cuda.memory_reserved(device)
        return limit, torch.cuda.max_memory_reserved(device)

    def counters(self) -> DeviceCounters:
        return DeviceCounters(num_compiles=self._num_captures)

    def _capture(self, model: Model, inputs: PaddedBatch) -> Graph:
        # Libraries set themselves up on a first call, which cannot be captured. It does no harm:
        # the replay writes the same values to the cache.
        hidden = model(inputs)
        if self._output is None or len(self._output) < len(hidden):
            self._output = torch.empty_like(hidden)
        output = self._output[: len(hidden)]
        recording = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes calls that would spoil a capture in the default mode.
        with torch.cuda.graph(recording, self._pool, capture_error_mode="thread_local"):
            output.copy_(model(inputs))
        self._num_captures += 1
        return Graph(inputs, recording, output)


def open_gpu(rank: int) -> torch.device:
    """Under Ray a process sees only the GPU that it was given."""
    if not torch.backends.cuda.is_built():
        raise DeviceError(
            f"torch {torch.__version__} was built without CUDA: "
            "install a build that has it, or choose the device cpu"
        )
    if not torch.cuda.is_available():
        raise DeviceError(
            "torch can open no GPU: see `gaudi-serve doctor`, CUDA_VISIBLE_DEVICES, and that a "
            "worker's ray_actor_options keep `num_gpus: 1`"
        )
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _tensors(inputs: PaddedBatch) -> list[Tensor]:
    return [*inputs.tokens, *inputs.blocks]
