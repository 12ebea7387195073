"""From hidden states to tokens: the output head, then one task for each row."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gaudi_serve.kernels.cpu.buffers import MAX_RUN_ROWS, Buffer, Runs, counter, even_runs, row_of
from gaudi_serve.kernels.cpu.draws import draw, find_likeliest, first_equal, largest_of, masses
from gaudi_serve.kernels.cpu.matrices import Matrix
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, prefetch, present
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
from gaudi_serve.kernels.cpu.recording import Hidden
from gaudi_serve.kernels.sampling import (
    MAX_TOP_LOGPROBS,
    NO_TOKEN,
    SampledLogprobs,
    SampleRows,
    Samples,
)


@dataclass(frozen=True, eq=False)
class _Extras(Struct):
    """The features that most steps do without. An empty array is one that no row uses."""

    edit_starts: Pointer  # [samples + 1]
    edit_token_ids: Pointer
    biases: Pointer
    penalties: Pointer
    offsets: Pointer
    allowed: Pointer
    wants_logprobs: Pointer
    forced_token_ids: Pointer
    chosen: Pointer
    top_token_ids: Pointer
    top: Pointer

    @classmethod
    def of(cls, rows: SampleRows | None, num_top: int) -> "_Extras":
        def array(values: Any, dtype: DTypeLike) -> np.ndarray:
            return np.ascontiguousarray(() if values is None else values, dtype)

        edits = rows and rows.edits
        starts = np.searchsorted(edits.rows, range(len(rows.keys) + 1)) if rows and edits else None
        wanted = array(rows and rows.wants_logprobs, np.uint8)
        return cls(
            edit_starts=array(starts, np.int64),
            edit_token_ids=array(edits and edits.token_ids, np.int32),
            biases=array(edits and edits.biases, np.float32),
            penalties=array(edits and edits.penalties, np.float32),
            offsets=array(edits and edits.offsets, np.float32),
            allowed=array(rows and rows.allowed, np.int32),
            wants_logprobs=wanted,
            forced_token_ids=array(rows and rows.forced_token_ids, np.int32),
            chosen=np.zeros(len(wanted), np.float32),
            top_token_ids=np.zeros((len(wanted), num_top), np.int32),
            top=np.zeros((len(wanted), num_top), np.float32),
        )


_NO_EXTRAS = _Extras.of(None, 0)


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
    token_ids: Pointer
    extras: _Extras


class Head:
    """Takes `MAX_RUN_ROWS` rows at a time, which bounds the memory for logits."""

    def __init__(self, matrix: Matrix, vocab_size: int, softcap: float, max_rows: int) -> None:
        self._matrix, self._runs, self._num_rows = matrix, Runs.empty(1), counter()
        self._job = _Sampling(
            logits=Buffer.empty(MAX_RUN_ROWS, vocab_size, FLOAT32),
            edited=Buffer.empty(MAX_RUN_ROWS, vocab_size, FLOAT32),
            softcap=softcap,
            samples=np.zeros(max_rows, np.int64),
            keys=np.zeros(max_rows, np.uint32),
            temperatures=np.zeros(max_rows, np.float32),
            top_ks=np.zeros(max_rows, np.int32),
            top_ps=np.zeros(max_rows, np.float32),
            min_ps=np.zeros(max_rows, np.float32),
            token_ids=np.zeros(max_rows, np.int32),
            extras=_NO_EXTRAS,
        )
        self._programs: dict[tuple[Buffer, int], Program] = {}  # those without extras

    def sample(self, hidden: Hidden, rows: SampleRows) -> Samples:
        job, count, extras = self._job, len(rows.keys), _NO_EXTRAS
        job.samples[:count], job.keys[:count] = hidden.outputs, rows.keys
        job.temperatures[:count], job.top_ks[:count] = rows.temperatures, rows.top_ks
        job.top_ps[:count], job.min_ps[:count] = rows.top_ps, rows.min_ps
        features = (rows.edits, rows.allowed, rows.wants_logprobs, rows.forced_token_ids)
        if any(feature is not None for feature in features):
            extras = _Extras.of(rows, min(MAX_TOP_LOGPROBS, job.logits.width))
        for first in range(0, count, MAX_RUN_ROWS):
            self._num_rows[0] = num_rows = min(MAX_RUN_ROWS, count - first)
            self._runs.fill(even_runs(num_rows))
            program = self._program(hidden.states, first, extras)
            hidden.wait()
            program.run()
        logprobs = SampledLogprobs(extras.chosen, extras.top_token_ids, extras.top)
        return Samples(job.token_ids[:count].copy(), logprobs if len(extras.chosen) else None)

    def _program(self, states: Buffer, first: int, extras: _Extras) -> Program:
        if extras is _NO_EXTRAS and (states, first) in self._programs:
            return self._programs[states, first]
        x = replace(states, data=states.data[first:])
        job = replace(self._job, samples=self._job.samples[first:], extras=extras)
        product = product_stage(x, self._runs, [self._matrix], job.logits)
        program = Program([product, Stage(_sample, job, self._num_rows)])
        if extras is _NO_EXTRAS:
            self._programs[states, first] = program
        return program


def _sample(job: _Sampling, row: int, _thread: Thread) -> int:
    sample, logits, extras = job.samples[row], row_of(job.logits, row), job.extras
    largest = _finish_logits(logits, job.logits.width, job.softcap)
    token = extras.forced_token_ids[sample] if present(extras.forced_token_ids) else NO_TOKEN
    if math.isnan(largest):
        token = NO_TOKEN
    elif token == NO_TOKEN:
        token = _pick(job, sample, logits, largest, row_of(job.edited, row))
    job.token_ids[sample] = token
    if token != NO_TOKEN and present(extras.wants_logprobs) and extras.wants_logprobs[sample]:
        _report(job, sample, logits, largest)
    return 0


@inline
def _finish_logits(logits: Pointer, size: int, softcap: float) -> float:
    """Caps and pads them. Gives the largest, or NaN if any is not finite."""
    largest, poison = floats(-np.inf), floats(0)
    for at in range(0, size, LANES):
        prefetch(logits + (at + 1024))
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
    if present(job.extras.allowed) or len(_edits_of(job.extras, sample)):
        _edit(job.extras, sample, logits, size, edited)
        logits, largest = edited, largest_of(edited, size)
    if largest == -np.inf:
        return NO_TOKEN
    if temperature == 0 or largest == np.inf:
        return first_equal(logits, largest)
    top_k, top_p, min_p = job.top_ks[sample], job.top_ps[sample], job.min_ps[sample]
    return draw(logits, size, largest, job.keys[sample], temperature, top_k, top_p, min_p)


@inline
def _edits_of(extras: _Extras, sample: int) -> range:
    starts = extras.edit_starts
    return range(starts[sample], starts[sample + 1]) if present(starts) else range(0)


@inline
def _edit(extras: _Extras, sample: int, logits: Pointer, size: int, edited: Pointer) -> None:
    allowed = extras.allowed + sample * ((size + 31) // 32)
    for at in range(0, size, LANES):
        bits = words(allowed[at // 32] >> at % 32 if present(extras.allowed) else -1)
        store(edited + at, where(bits >> lane_numbers() & 1 != 0, load(logits + at), -np.inf))
    for edit in _edits_of(extras, sample):
        token, penalty = extras.edit_token_ids[edit], extras.penalties[edit]
        logit = edited[token] + extras.biases[edit]
        logit = (logit / penalty if logit > 0 else logit * penalty) + extras.offsets[edit]
        edited[token] = -np.inf if math.isnan(logit) else logit


@inline
def _report(job: _Sampling, sample: int, logits: Pointer, largest: float) -> None:
    extras, size, count = job.extras, job.logits.width, min(MAX_TOP_LOGPROBS, job.logits.width)
    log_total = largest + math.log(masses(logits, size, largest, 1.0, largest, -np.inf)[1])
    extras.chosen[sample] = logits[job.token_ids[sample]] - log_total
    top = extras.top + sample * count
    find_likeliest(logits, size, count, extras.top_token_ids + sample * count, top)
    for rank in range(count):
        top[rank] -= log_total
