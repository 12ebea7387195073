"""Attention over the paged cache, on the same tiles as every other product.

A task is one KV head of one visit (see `inputs`). For each span it scores all the queries against
the keys, turns the scores into weights, and multiplies those by the values. The span's result is
then folded into the query's *state*: the weighted sum of values, the largest score, and the sum of
the weights relative to that score. A second kernel folds a lone token's states in the same way.
Since spans lie at fixed positions, a token gets the same bits however it was batched.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gaudi_serve.kernels.cpu.buffers import Buffer, RowSet, bundle, row_of
from gaudi_serve.kernels.cpu.cache import MAX_HEAD_SIZE, Cache, Heads, keys_of
from gaudi_serve.kernels.cpu.inputs import (
    END,
    FIRST_QUERY,
    MAX_SPAN,
    NUM_QUERIES,
    SEQUENCE,
    START,
    VISIT_FIELDS,
    Inputs,
    blocks_of,
)
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import (
    Pointer,
    address,
    item_bytes,
    pointer_to,
    stack,
)
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.cpu.native.vectors import (
    at_least,
    floats,
    fma,
    lane_max,
    lane_numbers,
    lane_sum,
    where,
)
from gaudi_serve.kernels.cpu.numbers import (
    FLOAT32,
    LOG2_E,
    exp2,
    first_lanes,
    load,
    soft_cap,
    store,
)
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, Panel, Rows
from gaudi_serve.kernels.cpu.tiles import Ahead, Tile, multiply

STATE_EXTRA = LANES  # after a state's `heads.stride` values
_LARGEST, _TOTAL = range(2)  # the places there
_NO_SCORE = -1e30  # finite, so that a span with no visible key folds in as nothing
_MAX_QUERIES = 64  # at a time
_SPAN_STRIDE = MAX_SPAN + 2 * PANEL
_SCORES_SIZE = _MAX_QUERIES * _SPAN_STRIDE
_HEADS_SIZE = _MAX_QUERIES * (MAX_HEAD_SIZE + STATE_EXTRA)


@dataclass(frozen=True, eq=False)
class Attending(Struct):
    inputs: Inputs
    rows: RowSet  # the queries whose results are wanted
    heads: Heads
    tile: Tile
    cache: Cache
    queries: Buffer  # [rows, heads * heads.stride]
    scale: float
    softcap: float  # 0 for none
    window: int
    states: Pointer  # [slots, heads, heads.stride + STATE_EXTRA]
    out: Buffer


class _Queries(NamedTuple):
    count: int
    values: Rows
    positions: Pointer
    states: Pointer  # addresses


class _Span(NamedTuple):
    blocks: Pointer
    kv_head: int
    start: int
    length: int


def attend(job: Attending, task: int, _thread: Thread) -> int:
    inputs = job.inputs
    kv_head, index = divmod(task, inputs.num_visits[0])
    visit = inputs.visits + index * VISIT_FIELDS
    next_visit = visit + (VISIT_FIELDS if index + 1 < inputs.num_visits[0] else 0)
    values = Rows(stack(job.queries.data, _HEADS_SIZE), job.heads.stride)
    room = _Queries(0, values, stack(np.int64, _MAX_QUERIES), stack(np.int64, _MAX_QUERIES))
    for first in range(0, visit[NUM_QUERIES] * job.heads.group, _MAX_QUERIES):
        queries = _gather(job, visit, kv_head, first, room)
        oldest = np.int64(visit[END])
        for query in range(queries.count):
            oldest = min(oldest, queries.positions[query] + 1 - job.window)
        start = max(visit[START], oldest // inputs.span * inputs.span)
        while queries.count and start < visit[END]:
            span, start = _span(inputs, visit, kv_head, start), start + inputs.span
            if start < visit[END]:
                following = _span(inputs, visit, kv_head, start)
            else:
                following = _span(inputs, next_visit, kv_head, next_visit[START])
            _attend_span(job, queries, span, following)
    return 0


@inline
def _span(inputs: Inputs, visit: Pointer, kv_head: int, start: int) -> _Span:
    blocks = blocks_of(inputs, visit[SEQUENCE], start)
    return _Span(blocks, kv_head, np.int64(start), min(inputs.span, visit[END] - start))


@inline
def _state(job: Attending, slot: int, head: int) -> Pointer:
    heads = job.heads
    index = slot * heads.num_kv_heads * heads.group + head
    return job.states + index * (heads.stride + STATE_EXTRA)


@inline
def _gather(job: Attending, visit: Pointer, kv_head: int, first: int, room: _Queries) -> _Queries:
    """Copies the wanted queries side by side, and empties their states."""
    inputs, heads = job.inputs, job.heads
    count, values, positions, states = room
    for index in range(first, min(first + _MAX_QUERIES, visit[NUM_QUERIES] * heads.group)):
        visitor, member = divmod(index, heads.group)
        row, head = inputs.queries[visit[FIRST_QUERY] + visitor], kv_head * heads.group + member
        if row < job.rows.count[0]:
            query = row_of(job.queries, row) + head * heads.stride
            state = _state(job, inputs.first_slots[row] + visit[START] // inputs.span, head)
            for at in range(0, heads.stride, LANES):
                store(values.data + (count * heads.stride + at), load(query + at))
                store(state + at, floats(0))
            state[heads.stride + _LARGEST], state[heads.stride + _TOTAL] = _NO_SCORE, 0
            positions[count], states[count] = inputs.positions[row], address(state)
            count += 1
    return _Queries(count, values, positions, states)


@inline
def _attend_span(job: Attending, queries: _Queries, span: _Span, following: _Span) -> None:
    heads = job.heads
    scores = Rows(stack(FLOAT32, _SCORES_SIZE), _SPAN_STRIDE)
    weights = Rows(stack(job.queries.data, _SCORES_SIZE), _SPAN_STRIDE)
    results = Rows(stack(FLOAT32, _HEADS_SIZE), heads.stride + STATE_EXTRA)
    _score(job, queries, span, scores)
    for query in range(queries.count):
        end = min(queries.positions[query] + 1 - span.start, span.length)
        start = queries.positions[query] + 1 - job.window - span.start
        row, extra = query * _SPAN_STRIDE, results.data + (query * results.stride + heads.stride)
        extra[_LARGEST], extra[_TOTAL] = _weigh(
            job, scores.data + row, start, end, span.length, weights.data + row
        )
    _mix(job, weights, queries.count, span, following, results)
    for query in range(queries.count):
        state = pointer_to(FLOAT32, queries.states[query])
        _fold(state, results.data + query * results.stride, heads.stride)


@inline
def _score(job: Attending, queries: _Queries, span: _Span, scores: Rows) -> None:
    """A panel that reaches past its block makes junk, which the next block's scores replace."""
    block_size, size = job.inputs.block_size, item_bytes(job.cache.data)
    num_steps = (job.heads.size + STEP - 1) // STEP
    num_panels = (block_size + PANEL - 1) // PANEL
    share = job.cache.values_size * size // num_panels
    for index in range((span.length + block_size - 1) // block_size):
        keys = keys_of(job.cache, job.heads, span.blocks[index], span.kv_head)
        for column in range(0, min(block_size, span.length - index * block_size), PANEL):
            panel = Panel(pointer_to(np.int32, keys) + column, size * block_size)
            out = Rows(scores.data + (index * block_size + column), scores.stride)
            values = Ahead(address(keys + job.cache.keys_size) + column // PANEL * share, share)
            multiply(job.tile, queries.values, queries.count, panel, num_steps, out, 0, values)


@inline
def _weigh(
    job: Attending, scores: Pointer, start: int, end: int, length: int, weights: Pointer
) -> tuple[float, float]:
    """The softmax's numerators, for the keys from `start` to `end`, and zeros for all others."""
    largest, total, at = floats(_NO_SCORE), floats(0), 0
    while at < end:
        score = load(scores + at) * job.scale
        score = (soft_cap(score, job.softcap) if job.softcap else score) * LOG2_E
        if at < start or at + LANES > end:
            lanes = lane_numbers() + at
            score = where((lanes >= start) & (lanes < end), score, -np.inf)
        store(scores + at, score)
        largest, at = at_least(largest, score), at + LANES
    top = lane_max(largest)
    for lane in range(0, at, LANES):
        weight = exp2(load(scores + lane) - top)
        store(weights + lane, weight)
        total += weight
    for lane in range(at, length + job.tile.depth_multiple, LANES):
        store(weights + lane, floats(0))
    return top, lane_sum(total)


@inline
def _mix(
    job: Attending, weights: Rows, count: int, span: _Span, following: _Span, results: Rows
) -> None:
    heads, block_size, size = job.heads, job.inputs.block_size, item_bytes(job.cache.data)
    share, multiple = job.cache.keys_size * size // (heads.stride // PANEL), job.tile.depth_multiple
    for index in range((span.length + block_size - 1) // block_size):
        values = keys_of(job.cache, heads, span.blocks[index], span.kv_head) + job.cache.keys_size
        x = Rows(weights.data + index * block_size, weights.stride)
        depth = min(block_size, span.length - index * block_size)
        num_steps = (depth + multiple - 1) // multiple * multiple // STEP
        next_block = following.blocks[min(index, (following.length - 1) // block_size)]
        next_keys = address(keys_of(job.cache, heads, next_block, following.kv_head))
        for column in range(0, heads.size, PANEL):
            panel = Panel(pointer_to(np.int32, values) + column, size * heads.size)
            out = Rows(results.data + column, results.stride)
            keys = Ahead(next_keys + column // PANEL * share, share)
            multiply(job.tile, x, count, panel, num_steps, out, index, keys)


@inline
def _fold(state: Pointer, other: Pointer, size: int) -> None:
    ours, theirs = state + size, other + size
    largest = max(ours[_LARGEST], theirs[_LARGEST])
    keep, take = exp2(floats(ours[_LARGEST] - largest)), exp2(floats(theirs[_LARGEST] - largest))
    for at in range(0, size + STATE_EXTRA, LANES):  # the total too
        store(state + at, fma(load(other + at), take, load(state + at) * keep))
    ours[_LARGEST] = largest


def conclude(job: Attending, task: int, _thread: Thread) -> int:
    """Folds each row's states into one, and divides by the sum of the weights."""
    inputs, heads = job.inputs, job.heads
    for row in bundle(job.rows, task):
        first = inputs.first_slots[row]
        for head in range(heads.num_kv_heads * heads.group):
            state, out = _state(job, first, head), row_of(job.out, row) + head * heads.size
            for slot in range(first + 1, first + inputs.num_slots[row]):
                _fold(state, _state(job, slot, head), heads.stride)
            factor = 1 / state[heads.stride + _TOTAL]
            for at in range(0, heads.size, LANES):
                store(out + at, first_lanes(load(state + at) * factor, heads.size - at))
    return 0
