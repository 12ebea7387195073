"""A mixture of experts: routing before the products, and the weighted sum after them.

Each (row, chosen expert) pair gets a *place*, and places go by expert. So an expert's products are
runs of neighbouring rows, and an expert that nobody chose has no run and is never read.
"""

import math
from dataclasses import dataclass

from gaudi_serve.kernels.cpu.buffers import (
    FIRST_ROW,
    MATRIX,
    MAX_RUN_ROWS,
    NUM_ROWS,
    RUN_FIELDS,
    Buffer,
    RowSet,
    Runs,
    bundle,
    row_of,
)
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.cpu.native.vectors import floats, fma
from gaudi_serve.kernels.cpu.numbers import load, store


@dataclass(frozen=True, eq=False)
class Routing(Struct):
    rows: RowSet
    num_chosen: int
    renormalize: bool
    x: Buffer
    logits: Buffer  # [rows, experts]
    choices: Pointer  # [rows, num_chosen]
    weights: Pointer  # [rows, num_chosen]
    places: Pointer  # [rows, num_chosen]
    next_places: Pointer  # [experts]
    runs: Runs
    sorted_x: Buffer  # [places, features]
    sorted_out: Buffer
    out: Buffer


def choose(job: Routing, task: int, _thread: Thread) -> int:
    for row in bundle(job.rows, task):
        odds, first = row_of(job.logits, row), row * job.num_chosen
        largest, total, chosen_total = odds[0], 0.0, 0.0
        for expert in range(job.logits.width):
            largest = max(largest, odds[expert])
        for expert in range(job.logits.width):
            odds[expert] = math.exp(odds[expert] - largest)
            total += odds[expert]
        for choice in range(first, first + job.num_chosen):
            best = _first_largest(odds, job.logits.width)
            job.choices[choice], job.weights[choice] = best, odds[best]
            chosen_total += odds[best]
            odds[best] = -1
        for choice in range(first, first + job.num_chosen):
            job.weights[choice] /= chosen_total if job.renormalize else total
    return 0


@inline
def _first_largest(values: Pointer, count: int) -> int:
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


def assign_places(job: Routing, _task: int, _thread: Thread) -> int:
    """A counting sort of the choices."""
    num_choices, start, num_runs = job.rows.count[0] * job.num_chosen, 0, 0
    for expert in range(job.logits.width):
        job.next_places[expert] = 0
    for choice in range(num_choices):
        job.next_places[job.choices[choice]] += 1
    for expert in range(job.logits.width):
        end = start + job.next_places[expert]
        for first in range(start, end, MAX_RUN_ROWS):
            run = job.runs.table + num_runs * RUN_FIELDS
            run[FIRST_ROW], run[NUM_ROWS] = first, min(MAX_RUN_ROWS, end - first)
            run[MATRIX], num_runs = expert, num_runs + 1
        job.next_places[expert], start = start, end
    job.runs.count[0] = num_runs
    for choice in range(num_choices):
        job.places[choice] = job.next_places[job.choices[choice]]
        job.next_places[job.choices[choice]] += 1
    return 0


def take_places(job: Routing, task: int, _thread: Thread) -> int:
    for row in bundle(job.rows, task):
        for choice in range(row * job.num_chosen, (row + 1) * job.num_chosen):
            place = row_of(job.sorted_x, job.places[choice])
            for at in range(0, job.x.width, LANES):
                store(place + at, load(row_of(job.x, row) + at))
    return 0


def combine(job: Routing, task: int, _thread: Thread) -> int:
    for row in bundle(job.rows, task):
        for at in range(0, job.out.width, LANES):
            total = floats(0)
            for choice in range(row * job.num_chosen, (row + 1) * job.num_chosen):
                result = load(row_of(job.sorted_out, job.places[choice]) + at)
                total = fma(result, job.weights[choice], total)
            store(row_of(job.out, row) + at, total)
    return 0
