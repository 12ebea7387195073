"""From hidden states to tokens: the output head, then one task for each row."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.kernels.cpu.buffers import MAX_RUN_ROWS, Buffer, Runs, even_runs, row_of
from gaudi_serve.kernels.cpu.draws import draw, find_likeliest, first_equal, largest_of, masses
from gaudi_serve.kernels.cpu.matrices import Matrix
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, present
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Program, Stage, Thread
from gaudi_serve.kernels.cpu.native.vectors import (
    at_least,
    floats,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    where,
    words,
)
from gaudi_serve.kernels.cpu.numbers import FLOAT32, first_lanes, load, soft_cap, store
from gaudi_serve.kernels.cpu.products import product_stage
from gaudi_serve.kernels.sampling import (
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    LogitEdits,
    SampledLogprobs,
    SampleRows,
    Samples,
)

_NO_EDITS = LogitEdits(*[np.empty(0, np.int32)] * 2, *[np.empty(0, np.float32)] * 3)


@dataclass(frozen=True, eq=False)
class _Sampling(Struct):
    logits: Buffer
    edited: Buffer
    softcap: float  # 0 for none
    samples: Pointer  # for each row of logits, its place in the arrays below
    keys: Pointer
    temperatures: Pointer
    top_ks: Pointer
    top_ps: Pointer
    min_ps: Pointer
    edit_starts: Pointer  # [samples + 1]
    edit_token_ids: Pointer
    biases: Pointer
    penalties: Pointer
    offsets: Pointer
    allowed: Pointer
    wants_logprobs: Pointer
    forced_token_ids: Pointer
    token_ids: Pointer
    chosen: Pointer
    top_token_ids: Pointer
    top: Pointer


class Head:
    def __init__(self, matrix: Matrix, vocab_size: int, softcap: float | None) -> None:
        self._matrix, self._softcap = matrix, float(softcap or 0)
        self._logits = Buffer.empty(MAX_RUN_ROWS, vocab_size, FLOAT32)
        self._edited = Buffer.empty(MAX_RUN_ROWS, vocab_size, FLOAT32)
        self._runs = Runs.empty(1)

    def sample(self, hidden: Buffer, hidden_rows: NDArray[np.int32], rows: SampleRows) -> Samples:
        """`hidden_rows` says where each of `rows` is, among the first rows of `hidden`."""
        count, num_top = len(hidden_rows), min(MAX_TOP_LOGPROBS, self._logits.width)
        wanted = 0 if rows.wants_logprobs is None else count
        token_ids = np.empty(count, np.int32)
        logprobs = SampledLogprobs(
            np.zeros(wanted, np.float32),
            np.zeros((wanted, num_top), np.int32),
            np.zeros((wanted, num_top), np.float32),
        )
        settings, order = _settings(rows), np.argsort(hidden_rows)
        for first in range(0, count, MAX_RUN_ROWS):
            samples = order[first : first + MAX_RUN_ROWS]
            self._runs.fill(even_runs(len(samples)))
            x = Buffer(hidden.data[first:], hidden.stride, hidden.width)
            job = _Sampling(
                self._logits, self._edited, self._softcap, samples, *settings, token_ids, *logprobs
            )
            product = product_stage(x, self._runs, [self._matrix], self._logits)
            Program([product, Stage(_sample, job, tasks_each=len(samples))]).run()
        return Samples(token_ids, None if rows.wants_logprobs is None else logprobs)


def _settings(rows: SampleRows) -> list[np.ndarray]:
    edits = rows.edits or _NO_EDITS
    fields = (
        (rows.keys, np.uint32),
        (rows.temperatures, np.float32),
        (rows.top_ks, np.int32),
        (rows.top_ps, np.float32),
        (rows.min_ps, np.float32),
        (np.searchsorted(edits.rows, np.arange(len(rows.keys) + 1)), np.int64),
        (edits.token_ids, np.int32),
        (edits.biases, np.float32),
        (edits.penalties, np.float32),
        (edits.offsets, np.float32),
        (rows.allowed, np.int32),
        (rows.wants_logprobs, np.uint8),
        (rows.forced_token_ids, np.int32),
    )
    return [np.ascontiguousarray(() if array is None else array, dtype) for array, dtype in fields]


def _sample(job: _Sampling, row: int, _thread: Thread) -> int:
    sample, logits = job.samples[row], row_of(job.logits, row)
    largest = _finish_logits(logits, job.logits.width, job.softcap)
    token = job.forced_token_ids[sample] if present(job.forced_token_ids) else NO_TOKEN
    if math.isnan(largest):
        token = NO_TOKEN
    elif token == NO_TOKEN:
        token = _pick(job, sample, logits, largest, row_of(job.edited, row))
    job.token_ids[sample] = token
    if token != NO_TOKEN and present(job.wants_logprobs) and job.wants_logprobs[sample]:
        _report(job, sample, logits, largest)
    return 0


@inline
def _finish_logits(logits: Pointer, size: int, softcap: float) -> float:
    """Caps and pads them. Gives the largest, or NaN if any is not finite."""
    largest, poison = floats(-np.inf), floats(0)
    for at in range(0, size, LANES):
        logit = load(logits + at)
        poison = fma(first_lanes(logit, size - at), 0.0, poison)
        if softcap or at + LANES > size:
            logit = soft_cap(logit, softcap) if softcap else logit
            logit = where(lane_numbers() < size - at, logit, -np.inf)
            store(logits + at, logit)
        largest = at_least(largest, logit)
    return lane_max(largest) + lane_sum(poison)


@inline
def _pick(job: _Sampling, sample: int, logits: Pointer, largest: float, edited: Pointer) -> int:
    size, temperature = job.logits.width, job.temperatures[sample]
    if present(job.allowed) or job.edit_starts[sample] < job.edit_starts[sample + 1]:
        _edit(job, sample, logits, edited)
        logits, largest = edited, largest_of(edited, size)
    if largest == -np.inf:
        return NO_TOKEN
    if temperature == 0 or largest == np.inf:
        return first_equal(logits, largest)
    top_k, top_p, min_p = job.top_ks[sample], job.top_ps[sample], job.min_ps[sample]
    return draw(logits, size, largest, job.keys[sample], temperature, top_k, top_p, min_p)


@inline
def _edit(job: _Sampling, sample: int, logits: Pointer, edited: Pointer) -> None:
    size = job.logits.width
    allowed = job.allowed + sample * ((size + 31) // 32)
    for at in range(0, size, LANES):
        bits = words(allowed[at // 32] >> at % 32 if present(job.allowed) else -1)
        store(edited + at, where(bits >> lane_numbers() & 1 != 0, load(logits + at), -np.inf))
    for edit in range(job.edit_starts[sample], job.edit_starts[sample + 1]):
        token, penalty = job.edit_token_ids[edit], job.penalties[edit]
        logit = edited[token] + job.biases[edit]
        logit = (logit / penalty if logit > 0 else logit * penalty) + job.offsets[edit]
        edited[token] = -np.inf if math.isnan(logit) else logit


@inline
def _report(job: _Sampling, sample: int, logits: Pointer, largest: float) -> None:
    size, count = job.logits.width, min(MAX_TOP_LOGPROBS, job.logits.width)
    log_total = largest + math.log(masses(logits, size, largest, 1.0, largest, -np.inf)[1])
    job.chosen[sample] = logits[job.token_ids[sample]] - log_total
    top = job.top + sample * count
    find_likeliest(logits, size, count, job.top_token_ids + sample * count, top)
    for rank in range(count):
        top[rank] -= log_total
