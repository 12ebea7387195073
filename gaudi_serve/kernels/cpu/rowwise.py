"""Kernels that work on one row at a time: the embedding, and the residual sum with its norm."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gaudi_serve.kernels.cpu.buffers import Buffer, RowSet, bundle, claim_all, prefetch_all, row_of
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, present
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.cpu.native.vectors import floats, fma, lane_sum
from gaudi_serve.kernels.cpu.numbers import as_array, first_lanes, load, store
from gaudi_serve.kernels.interface import NormWeights


@dataclass(frozen=True, eq=False)
class Embedding(Struct):
    rows: RowSet
    token_ids: Pointer
    positions: Pointer
    table: Buffer
    scale: float
    position_table: Buffer
    out: Buffer


def embed(job: Embedding, task: int, _thread: Thread) -> int:
    for row in bundle(job.rows, task):
        token = row_of(job.table, job.token_ids[row])
        position = row_of(job.position_table, job.positions[row])
        for at in range(0, job.out.width, LANES):
            offset = load(position + at) if present(job.position_table.data) else floats(0)
            store(row_of(job.out, row) + at, fma(load(token + at), job.scale, offset))
    return 0


@dataclass(frozen=True, eq=False)
class Norm(Struct):
    weight: Pointer  # without one, the norm only copies
    bias: Pointer
    eps: float
    centered: bool

    @classmethod
    def of(cls, weights: NormWeights | None) -> "Norm":
        if weights is None:
            return cls(_whole_vectors(None), _whole_vectors(None), 0.0, False)
        weight, bias = _whole_vectors(weights.weight), _whole_vectors(weights.bias)
        return cls(weight, bias, float(weights.eps), weights.centered)


def _whole_vectors(values: Tensor | None) -> np.ndarray:
    if values is None:
        return np.empty(0, np.float32)
    return memory.constant(np.pad(as_array(values.float()), (0, -len(values) % LANES)))


@dataclass(frozen=True, eq=False)
class AddAndNorm(Struct):
    """x += update * scale, then out = norm(x). Either `update` or `out` may be absent."""

    rows: RowSet
    x: Buffer
    update: Buffer
    scale: float
    norm: Norm
    out: Buffer


def add_and_norm(job: AddAndNorm, task: int, _thread: Thread) -> int:
    for row in bundle(job.rows, task):
        x, update = row_of(job.x, row), row_of(job.update, row)
        prefetch_all(x + 2 * job.x.stride, job.x.width)
        for at in range(0, job.update.width, LANES):
            store(x + at, fma(load(update + at), job.scale, load(x + at)))
        if present(job.out.data):
            claim_all(row_of(job.out, row + 1), job.out.width)
            normalize(job.norm, x, job.x.width, row_of(job.out, row))
    return 0


@inline
def normalize(norm: Norm, x: Pointer, width: int, out: Pointer) -> None:
    """Writes whole vectors, with zeros past `width`, whatever lies there in `x`."""
    if not present(norm.weight):
        for at in range(0, width, LANES):
            store(out + at, first_lanes(load(x + at), width - at))
        return
    total = squares = more_squares = floats(0)
    for at in range(0, width if norm.centered else 0, LANES):
        total += first_lanes(load(x + at), width - at)
    mean = floats(lane_sum(total) / width)
    for at in range(0, width, LANES):
        deviation = first_lanes(load(x + at) - mean, width - at)
        # Two sums take turns, so that neither waits for its last addition.
        squares, more_squares = more_squares, fma(deviation, deviation, squares)
    factor = floats(1 / math.sqrt(lane_sum(squares + more_squares) / width + norm.eps))
    for at in range(0, width, LANES):
        scaled = first_lanes(load(x + at) - mean, width - at) * factor
        bias = load(norm.bias + at) if present(norm.bias) else floats(0)
        store(out + at, fma(scaled, load(norm.weight + at), bias))
