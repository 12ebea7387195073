"""This machine's limits on all its cores: reading memory, and multiplying bfloat16.

python benchmarks/roofline.py

Each is the best of many short trials. The arithmetic is the cpu device's innermost tile, on
operands that stay in the first-level cache.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gaudi_serve.kernels.cpu.ahead import soon
from gaudi_serve.kernels.cpu.amx import best_tile
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.pointers import address, prefetch, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import HAS_BFLOAT16, LANES
from gaudi_serve.kernels.cpu.native.threads import Program, Stage
from gaudi_serve.kernels.cpu.native.vectors import floats, lane_sum, load_floats
from gaudi_serve.kernels.cpu.numbers import BFLOAT16, FLOAT32, as_array
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, Panel, Rows
from gaudi_serve.kernels.cpu.tiles import Tile, multiply
from gaudi_serve.kernels.host import usable_cores

READ_BYTES = 2**30  # far more than any cache
TASK_FLOATS = 2**20
ROWS, DEPTH, REPEATS = 32, 384, 200
SUMS = ROWS * PANEL


class Roofline(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


@dataclass(frozen=True, eq=False)
class Reading(Struct):
    data: np.ndarray
    sums: np.ndarray
    distance: int  # of the prefetch, in bytes


def read(job, task, _thread):
    total = floats(0)
    for at in range(task * TASK_FLOATS, (task + 1) * TASK_FLOATS, LANES):
        prefetch(address(job.data + at) + job.distance)
        total += load_floats(job.data + at)
    job.sums[task] = lane_sum(total)
    return 0


@dataclass(frozen=True, eq=False)
class Multiplying(Struct):
    tile: Tile
    operands: np.ndarray


def multiply_again(job, _task, _thread):
    x, out = Rows(job.operands, DEPTH), Rows(stack(FLOAT32, SUMS), PANEL)
    panel = Panel(job.operands, (2 if HAS_BFLOAT16 else 4) * PANEL)
    for _ in range(REPEATS):
        multiply(job.tile, x, ROWS, panel, DEPTH // STEP, out, 0, soon(address(job.operands), 0))
    return 0


def best_seconds(stage, num_trials):
    program, times = Program([stage]), []
    for _ in range(num_trials):
        start = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - start)
    return min(times)


def read_bandwidth():
    data = memory.reserve((READ_BYTES // 4,), FLOAT32)
    data[:] = 1
    sums = np.zeros(len(data) // TASK_FLOATS, FLOAT32)
    stages = [Stage(read, Reading(data, sums, d), tasks_each=len(sums)) for d in (0, 2048, 8192)]
    return READ_BYTES / min(best_seconds(stage, 8) for stage in stages)


def peak_flops():
    dtype, kind = (torch.bfloat16, BFLOAT16) if HAS_BFLOAT16 else (torch.float32, FLOAT32)
    operands = memory.zeros((ROWS, DEPTH), kind)
    operands[:] = as_array(torch.randn(ROWS, DEPTH, dtype=dtype))  # zeros would draw less power
    job, num_tasks = Multiplying(best_tile(kind, kind, DEPTH), operands), 64 * usable_cores()
    seconds = best_seconds(Stage(multiply_again, job, tasks_each=num_tasks), 20)
    return num_tasks * REPEATS * 2 * ROWS * DEPTH * PANEL / seconds


def measure():
    return Roofline(read_bandwidth(), peak_flops())


if __name__ == "__main__":
    roofline = measure()
    print(f"{roofline.bytes_per_s / 1e9:.1f} GB/s, {roofline.flops_per_s / 1e12:.2f} TFLOP/s")
