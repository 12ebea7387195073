"""A linear layer: the product, then scales, bias, adapters, activation and residual, in one pass.

A task is one run of rows times one panel. Its sums stay in the first-level cache until they are
finished. Consecutive tasks take consecutive panels, so a thread reads the weights as one stream.
"""

import math
from dataclasses import dataclass

import numpy as np

from gaudi_serve.kernels.cpu.ahead import part_of
from gaudi_serve.kernels.cpu.buffers import (
    FIRST_ROW,
    MATRIX,
    MAX_RUN_ROWS,
    NUM_ROWS,
    RUN_FIELDS,
    Buffer,
    Runs,
    claim_all,
    prefetch_all,
    row_of,
)
from gaudi_serve.kernels.cpu.lookahead import NOTHING_AHEAD, Lookahead, extent, look_ahead
from gaudi_serve.kernels.cpu.matrices import Matrix
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.offers import TAKEN, offer, retract
from gaudi_serve.kernels.cpu.native.pointers import Pointer, pointer_to, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Stage, Thread
from gaudi_serve.kernels.cpu.native.vectors import Vector, fma
from gaudi_serve.kernels.cpu.numbers import FLOAT32, LOG2_E, exp2_for, load, store
from gaudi_serve.kernels.cpu.panels import PANEL, Panel, Rows
from gaudi_serve.kernels.cpu.tiles import multiply

ACTIVATIONS = {None: 0, "silu": 1, "gelu_tanh": 2}
_SILU, _GELU_TANH = ACTIVATIONS["silu"], ACTIVATIONS["gelu_tanh"]
_GELU_SLOPE = -2 * LOG2_E * math.sqrt(2 / math.pi)
_SUMS_SIZE = MAX_RUN_ROWS * PANEL


@dataclass(frozen=True, eq=False)
class Adapters(Struct):
    runs: Runs
    reduced: Buffer  # each row times its adapter's `down`
    ups: list[Matrix]  # without scales


@dataclass(frozen=True, eq=False)
class Product(Struct):
    x: Buffer
    runs: Runs
    matrices: list[Matrix]  # of one shape
    out: Buffer
    adapters: Adapters
    activation: int
    gated: bool
    adds: bool = False  # to what `out` holds
    lookahead: Lookahead = NOTHING_AHEAD


_NO_RUNS = Runs.empty(1)


def product_stage(
    x: Buffer,
    runs: Runs,
    matrices: list[Matrix],
    out: Buffer,
    *,
    adapters: Adapters | None = None,
    activation: str | None = None,
    gated: bool = False,
) -> Stage:
    adapters = adapters or Adapters(_NO_RUNS, x, matrices)
    job = Product(x, runs, matrices, out, adapters, ACTIVATIONS[activation], gated)
    return Stage(_product, job, runs.count, matrices[0].num_panels)


def _product(job: Product, task: int, thread: Thread) -> int:
    index, panel = divmod(task, job.matrices[0].num_panels)
    run = job.runs.table + index * RUN_FIELDS
    first, count, matrix = run[FIRST_ROW], run[NUM_ROWS], job.matrices[run[MATRIX]]
    sums, width = stack(FLOAT32, _SUMS_SIZE), LANES if job.gated else PANEL
    out = Rows(row_of(job.out, first) + panel * width, job.out.stride)
    for row in range(count):
        claim_all(out.data + row * out.stride, width)
    # `rest` is all that goes into the result besides the last group's products.
    rest, last = Rows(matrix.bias + panel * PANEL, 0), matrix.num_groups - 1
    if last or job.adapters.runs.count[0]:
        rest = _repeat(rest.data, count, stack(FLOAT32, _SUMS_SIZE))
        _add_adapters(job.adapters, panel, first, count, rest.data)
    ahead = look_ahead(job.lookahead, job.runs, job.matrices, task, thread)
    scales = matrix.scales + panel * matrix.num_groups * PANEL
    prefetch_all(scales, PANEL)
    prefetch_all(rest.data, PANEL)
    offer(thread.desk)
    for group in range(matrix.num_groups):
        x = Rows(row_of(job.x, first) + group * matrix.group_size, job.x.stride)
        weights, part = _panel(matrix, panel, group), part_of(ahead, group, last + 1)
        multiply(matrix.tile, x, count, weights, matrix.num_steps, Rows(sums, PANEL), 0, part)
        for at in range(0, count * PANEL if group < last else 0, LANES):
            scale = load(scales + (group * PANEL + at % PANEL))
            store(rest.data + at, fma(load(sums + at), scale, load(rest.data + at)))
    if not retract(thread.desk):
        return TAKEN
    _finish(job, sums, scales + last * PANEL, rest, count, out)
    return 0


@inline
def _repeat(row: Pointer, count: int, target: Pointer) -> Rows:
    for at in range(0, count * PANEL, LANES):
        store(target + at, load(row + at % PANEL))
    return Rows(target, PANEL)


@inline
def _panel(matrix: Matrix, panel: int, group: int) -> Panel:
    start = pointer_to(np.int32, matrix.starts[panel])
    return Panel(start + group * matrix.num_steps * matrix.step_words, matrix.step_words)


@inline
def _add_adapters(adapters: Adapters, panel: int, first: int, count: int, sums: Pointer) -> None:
    for index in range(adapters.runs.count[0]):
        run = adapters.runs.table + index * RUN_FIELDS
        start = max(first, run[FIRST_ROW])
        num_rows = min(first + count, run[FIRST_ROW] + run[NUM_ROWS]) - start
        if num_rows > 0:
            up = adapters.ups[run[MATRIX]]
            x = Rows(row_of(adapters.reduced, start), adapters.reduced.stride)
            target = Rows(sums + (start - first) * PANEL, PANEL)
            ahead = extent(up.starts, min(panel + 1, up.num_panels - 1))
            multiply(up.tile, x, num_rows, _panel(up, panel, 0), up.num_steps, target, 1, ahead)


@inline
def _finish(
    job: Product, sums: Pointer, scales: Pointer, rest: Rows, count: int, out: Rows
) -> None:
    # With its activation a constant, each copy of the loop has no branch.
    if job.activation == _SILU:
        _finish_with(_SILU, job, sums, scales, rest, count, out)
    elif job.activation == _GELU_TANH:
        _finish_with(_GELU_TANH, job, sums, scales, rest, count, out)
    else:
        _finish_with(0, job, sums, scales, rest, count, out)


@inline
def _finish_with(
    activation: int, job: Product, sums: Pointer, scales: Pointer, rest: Rows, count: int, out: Rows
) -> None:
    left_scale, right_scale = load(scales), load(scales + LANES)
    for row in range(count):
        products, others = sums + row * PANEL, rest.data + row * rest.stride
        left = fma(load(products), left_scale, load(others))
        right = fma(load(products + LANES), right_scale, load(others + LANES))
        target = out.data + row * out.stride
        if job.gated:
            store(target, _activate(activation, target, left, left * right))
            continue
        left = _activate(activation, target, left, left)
        right = _activate(activation, target, right, right)
        if job.adds:
            left, right = load(target) + left, load(target + LANES) + right
        store(target, left)
        store(target + LANES, right)


@inline
def _activate(activation: int, target: Pointer, x: Vector, value: Vector) -> Vector:
    """Both activations are x times a sigmoid. `value` takes the place of that first x."""
    if activation == _SILU:
        return value / (exp2_for(target, x * -LOG2_E) + 1.0)
    if activation == _GELU_TANH:
        return value / (exp2_for(target, x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)) + 1.0)
    return value
