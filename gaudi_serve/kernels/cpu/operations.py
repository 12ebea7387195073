"""The decoder's operations. Building one packs its weights, and calling it records its stages."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gaudi_serve.kernels.cpu import attention, cache, experts, rowwise
from gaudi_serve.kernels.cpu.amx import best_tile
from gaudi_serve.kernels.cpu.buffers import MAX_RUN_ROWS, Buffer, Runs
from gaudi_serve.kernels.cpu.matrices import Matrix, pack
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.target import HAS_BFLOAT16, LANES
from gaudi_serve.kernels.cpu.native.threads import Stage
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FLOAT32, FORMATS, LOG2_E, as_array
from gaudi_serve.kernels.cpu.panels import PANEL
from gaudi_serve.kernels.cpu.products import Adapters, product_stage
from gaudi_serve.kernels.cpu.recording import Activations, Recording
from gaudi_serve.kernels.cpu.rotary import MAX_HEAD_SIZE, Rotation
from gaudi_serve.kernels.cpu.rowwise import Norm
from gaudi_serve.kernels.cpu.sampler import Head
from gaudi_serve.kernels.cpu.softmax import STATE_EXTRA
from gaudi_serve.kernels.interface import (
    AttentionSpec,
    DeviceOptions,
    ExpertWeights,
    Function,
    HeadWeights,
    LinearWeights,
    NormWeights,
    Rotary,
)
from gaudi_serve.kernels.registry import DeviceError

Operation = Callable[[Activations, Recording], Activations]


class CpuKernels:
    """Whatever feeds a product is rounded to the `operand` format. All else stays in float32."""

    def __init__(self, options: DeviceOptions) -> None:
        self.options = options
        self.operand = BFLOAT16 if options.dtype == torch.bfloat16 and HAS_BFLOAT16 else FLOAT32
        self.max_rows = max(options.max_num_batched_tokens, options.max_num_seqs)
        self.has_adapters = False
        self.num_allocations = 0  # of caches: a recording holds their addresses
        self._rotaries: dict[Rotary | None, tuple[Buffer, Buffer]] = {
            None: (Buffer.absent(FLOAT32), Buffer.absent(FLOAT32))
        }

    def embedding(
        self, table: Tensor, scale: float = 1.0, position_table: Tensor | None = None
    ) -> Callable[[Recording], Activations]:
        tokens = _table(table.to(self.options.dtype))
        positions = Buffer.absent(FORMATS[self.options.dtype])
        if position_table is not None:
            positions = _table(position_table.to(self.options.dtype))

        def record(recording: Recording) -> Activations:
            inputs, rows = recording.inputs, recording.rows
            out = recording.new("embedding", tokens.width, FLOAT32)
            job = rowwise.Embedding(
                rows,
                inputs.token_ids,
                inputs.positions,
                tokens,
                float(scale),
                positions,
                out.buffer,
            )
            recording.add(Stage(rowwise.embed, job, rows.num_bundles))
            return out

        return record

    def norm(self, weights: NormWeights) -> Operation:
        norm = Norm.of(weights)

        def record(x: Activations, recording: Recording) -> Activations:
            out = recording.new("norm", x.buffer.width, self.operand)
            recording.normalize(x, norm, out.buffer)
            return out

        return record

    def linear(self, weights: LinearWeights) -> Operation:
        self.has_adapters |= weights.adapters is not None
        return _Linear(self, weights)

    def experts(self, weights: ExpertWeights) -> Operation:
        return _Experts(self, weights)

    def attention(self, spec: AttentionSpec) -> "_Attention":
        if spec.rotary and spec.rotary not in self._rotaries:
            self._rotaries[spec.rotary] = _table(spec.rotary.cos), _table(spec.rotary.sin)
        return _Attention(self, spec, *self._rotaries[spec.rotary])

    def head(self, weights: HeadWeights) -> Head:
        scales = torch.full((len(weights.weight), 1), weights.scale)
        matrix = pack(weights.weight.to(self.options.dtype), self.operand, scales=scales)
        return Head(matrix, len(weights.weight), float(weights.softcap or 0), self.max_rows)

    def add(self, residual: Activations, update: Activations, scale: float = 1.0) -> Activations:
        recording = residual.recording
        total = recording.settle(residual, FLOAT32)
        if scale != 1 or not recording.add_in_product(update, total):
            total.update, total.update_scale = recording.settle(update), float(scale)
        return total

    def all_reduce(self, x: Activations) -> Activations:
        x = x.recording.settle(x, FLOAT32)
        x.recording.add_all_reduce(x.buffer)
        return x

    def region(self, function: Function) -> Function:
        return function

    def pack(self, weights: LinearWeights, *, compress: bool = True) -> Matrix:
        weight, scales = weights.weight, weights.scales
        return pack(
            weight.to(self.options.dtype) if scales is None else weight,
            self.operand,
            scales=scales,
            bias=weights.bias,
            gated=weights.gated,
            compress=compress,
        )


def _table(tensor: Tensor) -> Buffer:
    """Rows to look up. They stay where they are, unless they need padding to whole vectors."""
    padding = -tensor.shape[1] % LANES
    data = as_array(F.pad(tensor, (0, padding)) if padding else tensor)
    return Buffer(data, data.shape[1], tensor.shape[1])


class _Linear:
    def __init__(self, kernels: CpuKernels, weights: LinearWeights) -> None:
        self._operand = kernels.operand
        self._matrix = kernels.pack(weights)
        self._activation, self._gated = weights.activation, weights.gated
        self._width = len(weights.weight) // (2 if weights.gated else 1)
        self._downs: list[Matrix] = []
        if adapters := weights.adapters:
            self._rank = adapters.down.shape[1]
            self._downs = [kernels.pack(LinearWeights(down)) for down in adapters.down]
            ups = [LinearWeights(up, gated=weights.gated) for up in adapters.up]
            self._ups = [kernels.pack(up, compress=False) for up in ups]

    def __call__(self, x: Activations, recording: Recording) -> Activations:
        x, rows, adapters = recording.settle(x, self._operand), recording.rows, None
        if self._downs:
            reduced = recording.new("product", self._rank, self._operand)
            recording.add(product_stage(x.buffer, rows.adapter_runs, self._downs, reduced.buffer))
            adapters = Adapters(rows.adapter_runs, reduced.buffer, self._ups)
        use = "gated product" if self._gated else "product"
        out = recording.new(use, self._width, self._operand if self._activation else FLOAT32)
        recording.add(
            product_stage(
                x.buffer,
                rows.runs,
                [self._matrix],
                out.buffer,
                adapters=adapters,
                activation=self._activation,
                gated=self._gated,
            )
        )
        return out


class _Experts:
    def __init__(self, kernels: CpuKernels, weights: ExpertWeights) -> None:
        self._operand = kernels.operand
        self._router = kernels.linear(LinearWeights(weights.router))
        self._num_chosen, self._renormalize = weights.num_chosen, weights.renormalize
        self._ups = []
        for up in weights.ups:  # the sequence may read them one by one
            self._ups.append(kernels.pack(up))
            self._activation, self._width = up.activation, len(up.weight) // 2
        self._downs = [kernels.pack(down) for down in weights.downs]

    def __call__(self, x: Activations, recording: Recording) -> Activations:
        x, rows, chosen = recording.settle(x, self._operand), recording.rows, self._num_chosen
        logits = self._router(x, recording)
        sorted_x = recording.new("places", x.buffer.width, self._operand, chosen)
        inner = recording.new("gated product", self._width, self._operand, chosen)
        sorted_out = recording.new("product", x.buffer.width, FLOAT32, chosen)
        out = recording.new("mixture", x.buffer.width, FLOAT32)
        num_places = recording.max_rows * chosen
        runs = Runs.empty(len(self._ups) + num_places // MAX_RUN_ROWS)
        job = experts.Routing(
            rows,
            chosen,
            self._renormalize,
            x.buffer,
            logits.buffer,
            choices=np.zeros(num_places, np.int32),
            weights=np.zeros(num_places, np.float32),
            places=np.zeros(num_places, np.int32),
            next_places=np.zeros(len(self._ups), np.int64),
            runs=runs,
            sorted_x=sorted_x.buffer,
            sorted_out=sorted_out.buffer,
            out=out.buffer,
        )
        for stage in (
            Stage(experts.choose, job, rows.num_bundles),
            Stage(experts.assign_places, job),
            Stage(experts.take_places, job, rows.num_bundles),
            product_stage(
                job.sorted_x, runs, self._ups, inner.buffer, activation=self._activation, gated=True
            ),
            product_stage(inner.buffer, runs, self._downs, job.sorted_out),
            Stage(experts.combine, job, rows.num_bundles),
        ):
            recording.add(stage)
        return out


class _Attention:
    def __init__(self, kernels: CpuKernels, spec: AttentionSpec, cos: Buffer, sin: Buffer) -> None:
        if spec.head_size > MAX_HEAD_SIZE:
            raise DeviceError(
                f"the cpu device takes heads of up to {MAX_HEAD_SIZE} features, not "
                f"{spec.head_size}: use the portable device"
            )
        self._kernels, self._spec = kernels, spec
        group, size = spec.num_heads // spec.num_kv_heads, spec.head_size
        self._heads = cache.Heads(spec.num_kv_heads, group, size, memory.round_up(size, PANEL))
        self._queries, self._keys = (
            Rotation(Norm.of(norm), cos, sin, scale, size, self._heads.stride)
            for norm, scale in ((spec.query_norm, spec.scale * LOG2_E), (spec.key_norm, 1.0))
        )
        block_size, self._format = kernels.options.block_size, FORMATS[kernels.options.cache_dtype]
        self._tile = best_tile(kernels.operand, self._format, np.gcd(size, block_size))
        self.allocate(1)

    def allocate(self, num_blocks: int) -> None:
        block_size = self._kernels.options.block_size
        self._cache = cache.Cache.empty(num_blocks, self._heads, block_size, self._format)
        self._kernels.num_allocations += 1

    def __call__(self, qkv: Activations, recording: Recording) -> Activations:
        spec, heads, inputs = self._spec, self._heads, recording.inputs
        qkv, operand = recording.settle(qkv, FLOAT32), self._kernels.operand
        recording.add_cache_write(
            cache.Writing(
                inputs, heads, qkv.buffer, self._keys, self._cache, self._tile.depth_multiple
            )
        )
        shape = (inputs.max_slots, spec.num_heads, heads.stride + STATE_EXTRA)
        if shape not in recording.scratch:
            recording.scratch[shape] = memory.reserve(shape, FLOAT32)
        out = recording.new(f"attention of {heads.size}", spec.num_heads * heads.size, operand)
        job = attention.Attending(
            inputs,
            recording.rows,
            heads,
            self._tile,
            self._cache,
            qkv.buffer,
            self._queries,
            (spec.softcap or 0) * LOG2_E,
            spec.window or self._kernels.options.max_model_len,
            recording.scratch[shape],
            out.buffer,
        )
        recording.add(Stage(attention.attend, job, inputs.num_visits, spec.num_kv_heads))
        recording.add(Stage(attention.conclude, job, recording.rows.num_bundles))
        return out
