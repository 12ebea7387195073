"""Attention over the paged cache, on the same tiles as every other product.

A task is one KV head of one visit (see `inputs`). For each span it scores all the queries against
the keys, turns the scores into weights, and multiplies those by the values. The span's result is
then folded into the query's state (see `softmax`). If a query has several visits, a second kernel
folds their states in the same way. Since spans lie at fixed positions, a token gets the same bits
however it was batched.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gaudi_serve.kernels.cpu.ahead import soon
from gaudi_serve.kernels.cpu.buffers import Buffer, RowSet, bundle, claim_all, prefetch_all, row_of
from gaudi_serve.kernels.cpu.cache import Cache, Heads, key_panel, value_panel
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
from gaudi_serve.kernels.cpu.native.offers import TAKEN, offer, retract
from gaudi_serve.kernels.cpu.native.pointers import Pointer, address, pointer_to, present, stack
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.target import LANES
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.cpu.native.vectors import floats
from gaudi_serve.kernels.cpu.numbers import FLOAT32, store
from gaudi_serve.kernels.cpu.panels import PANEL, STEP, Panel, Rows
from gaudi_serve.kernels.cpu.rotary import MAX_HEAD_SIZE, Rotation, rotate
from gaudi_serve.kernels.cpu.softmax import STATE_EXTRA, divide, fold, mask, weigh
from gaudi_serve.kernels.cpu.tiles import Tile, multiply

_MAX_QUERIES = 64  # at a time
_SPAN_STRIDE = MAX_SPAN + 2 * PANEL
_SCORES_SIZE = _MAX_QUERIES * _SPAN_STRIDE
_HEADS_SIZE = _MAX_QUERIES * (MAX_HEAD_SIZE + STATE_EXTRA)
_POSITION, _STATE, _OUT, _QUERY_FIELDS = range(4)  # `_OUT` is 0 if other tasks add to the result
_TABLE_SIZE = _MAX_QUERIES * _QUERY_FIELDS


@dataclass(frozen=True, eq=False)
class Attending(Struct):
    inputs: Inputs
    rows: RowSet  # the queries whose results are wanted
    heads: Heads
    tile: Tile
    cache: Cache
    qkv: Buffer
    rotation: Rotation
    softcap: float  # 0 for none
    window: int
    states: Pointer  # [slots, heads, heads.stride + STATE_EXTRA]
    out: Buffer


class _Queries(NamedTuple):
    size: int
    values: Rows
    table: Pointer  # [size, _QUERY_FIELDS]


class _Span(NamedTuple):
    blocks: Pointer
    kv_head: int
    start: int
    length: int


def attend(job: Attending, task: int, thread: Thread) -> int:
    inputs = job.inputs
    index, kv_head = divmod(task, job.heads.num_kv_heads)
    visit = inputs.visits + index * VISIT_FIELDS
    for first in range(0, visit[NUM_QUERIES] * job.heads.group, _MAX_QUERIES):
        queries = _gather(job, visit, kv_head, first)
        if queries.size == 0:
            continue
        _prefetch_queries(job, task + 1)
        oldest = np.int64(inputs.max_blocks * inputs.block_size)
        for query in range(queries.size):
            oldest = min(oldest, _entry(queries, query)[_POSITION] + 1 - job.window)
        begin = max(visit[START], oldest // inputs.span * inputs.span)
        for start in range(begin, visit[END], inputs.span):
            span = _span(inputs, visit, kv_head, start)
            then = _next_keys(job, task, start + inputs.span)
            offer(thread.desk)
            results = _attend_span(job, queries, span, then)
            if not retract(thread.desk):
                return TAKEN
            for query in range(queries.size):
                state = pointer_to(FLOAT32, _entry(queries, query)[_STATE])
                fold(state, results.data + query * results.stride, job.heads.stride, start == begin)
        for query in range(queries.size):
            entry = _entry(queries, query)
            state, out = pointer_to(FLOAT32, entry[_STATE]), pointer_to(job.out.data, entry[_OUT])
            if present(out):
                divide(state, job.heads.stride, out, job.heads.size)
    return 0


@inline
def _prefetch_queries(job: Attending, task: int) -> None:
    index, kv_head = divmod(task, job.heads.num_kv_heads)
    if index < job.inputs.num_visits[0]:
        visit, width = job.inputs.visits + index * VISIT_FIELDS, job.heads.group * job.heads.size
        for visitor in range(visit[FIRST_QUERY], visit[FIRST_QUERY] + visit[NUM_QUERIES]):
            prefetch_all(row_of(job.qkv, job.inputs.queries[visitor]) + kv_head * width, width)


@inline
def _entry(queries: _Queries, query: int) -> Pointer:
    return queries.table + query * _QUERY_FIELDS


@inline
def _next_keys(job: Attending, task: int, start: int) -> Panel:
    """Those of this task from `start` on, or else the first of the next task."""
    inputs, num_kv_heads = job.inputs, job.heads.num_kv_heads
    visit = inputs.visits + task // num_kv_heads * VISIT_FIELDS
    if start >= visit[END]:
        task = min(task + 1, inputs.num_visits[0] * num_kv_heads - 1)
        visit = inputs.visits + task // num_kv_heads * VISIT_FIELDS
        start = visit[START]
    block = blocks_of(inputs, visit[SEQUENCE], start)[0]
    return key_panel(job.cache, block, task % num_kv_heads, 0)


@inline
def _span(inputs: Inputs, visit: Pointer, kv_head: int, start: int) -> _Span:
    blocks = blocks_of(inputs, visit[SEQUENCE], start)
    return _Span(blocks, kv_head, start, min(inputs.span, visit[END] - start))


@inline
def _state(job: Attending, slot: int, head: int) -> Pointer:
    heads = job.heads
    index = slot * heads.num_kv_heads * heads.group + head
    return job.states + index * (heads.stride + STATE_EXTRA)


@inline
def _gather(job: Attending, visit: Pointer, kv_head: int, first: int) -> _Queries:
    """Rotates the wanted queries, and lays them side by side."""
    inputs, heads, count = job.inputs, job.heads, 0
    values, table = stack(job.out.data, _HEADS_SIZE), stack(np.int64, _TABLE_SIZE)
    own_states = stack(FLOAT32, _HEADS_SIZE)
    for index in range(first, min(first + _MAX_QUERIES, visit[NUM_QUERIES] * heads.group)):
        visitor, member = divmod(index, heads.group)
        row, head = inputs.queries[visit[FIRST_QUERY] + visitor], kv_head * heads.group + member
        if row >= job.rows.count[0]:
            continue
        query, entry = row_of(job.qkv, row) + head * heads.size, table + count * _QUERY_FIELDS
        rotate(job.rotation, query, inputs.rotary_rows[row], values + count * heads.stride)
        if inputs.num_slots[row] == 1:
            state = own_states + count * (heads.stride + STATE_EXTRA)
            out = row_of(job.out, row) + head * heads.size
            claim_all(out, heads.size)
        else:
            state = _state(job, inputs.first_slots[row] + visit[START] // inputs.span, head)
            out = pointer_to(job.out.data, 0)
            claim_all(state, heads.stride + STATE_EXTRA)
        entry[_POSITION] = inputs.positions[row]
        entry[_STATE], entry[_OUT] = address(state), address(out)
        count += 1
    return _Queries(count, Rows(values, heads.stride), table)


@inline
def _attend_span(job: Attending, queries: _Queries, span: _Span, then: Panel) -> Rows:
    size = job.heads.stride
    scores = Rows(stack(FLOAT32, _SCORES_SIZE), _SPAN_STRIDE)
    weights = Rows(stack(job.out.data, _SCORES_SIZE), _SPAN_STRIDE)
    results = Rows(stack(FLOAT32, _HEADS_SIZE), size + STATE_EXTRA)
    _score(job, queries, span, scores)
    for query in range(queries.size):
        row, target = scores.data + query * scores.stride, weights.data + query * weights.stride
        end = _entry(queries, query)[_POSITION] + 1 - span.start
        mask(row, span.length, job.softcap, end - job.window, end)
        weigh(row, span.length, target, results.data + query * results.stride, size)
        for at in range(0, job.tile.depth_multiple, LANES):  # products read whole steps
            store(target + (span.length + at), floats(0))
    _mix(job, weights, queries.size, span, then, results)
    return results


@inline
def _score(job: Attending, queries: _Queries, span: _Span, scores: Rows) -> None:
    """A narrow panel makes junk past its block, which the next block's scores replace."""
    cache, at, index, column = job.cache, 0, 0, 0
    keys = key_panel(cache, span.blocks[0], span.kv_head, 0)
    while at < span.length:
        panel, out = keys, Rows(scores.data + at, scores.stride)
        at, column = at + min(PANEL, cache.block_size - column), column + PANEL
        if column >= cache.block_size:
            index, column = index + 1, 0
        if at < span.length:
            keys = key_panel(cache, span.blocks[index], span.kv_head, column)
        else:
            keys = value_panel(cache, span.blocks[0], span.kv_head, 0)
        num_steps = cache.key_depth // STEP
        ahead = soon(address(keys.data), 4 * num_steps * panel.step_words)
        multiply(job.tile, queries.values, queries.size, panel, num_steps, out, 0, ahead)


@inline
def _mix(job: Attending, weights: Rows, count: int, span: _Span, then: Panel, out: Rows) -> None:
    cache, multiple = job.cache, job.tile.depth_multiple
    for index in range((span.length + cache.block_size - 1) // cache.block_size):
        x = Rows(weights.data + index * cache.block_size, weights.stride)
        remaining = span.length - index * cache.block_size
        num_steps = (min(cache.block_size, remaining) + multiple - 1) // multiple * multiple // STEP
        for column in range(0, cache.head_size, PANEL):
            panel, following = value_panel(cache, span.blocks[index], span.kv_head, column), then
            if column + PANEL < cache.head_size:
                following = value_panel(cache, span.blocks[index], span.kv_head, column + PANEL)
            elif remaining > cache.block_size:
                following = value_panel(cache, span.blocks[index + 1], span.kv_head, 0)
            ahead = soon(address(following.data), 4 * num_steps * panel.step_words)
            sums = Rows(out.data + column, out.stride)
            multiply(job.tile, x, count, panel, num_steps, sums, index, ahead)


def conclude(job: Attending, task: int, _thread: Thread) -> int:
    """Finishes the rows that had several visits."""
    inputs, heads = job.inputs, job.heads
    for row in bundle(job.rows, task):
        if inputs.num_slots[row] == 1:
            continue
        end = inputs.first_slots[row] + inputs.num_slots[row]
        num_unseen = max(inputs.positions[row] + 1 - job.window, 0) // inputs.span
        first = min(inputs.first_slots[row] + num_unseen, end - 1)
        for head in range(heads.num_kv_heads * heads.group):
            state, out = _state(job, first, head), row_of(job.out, row) + head * heads.size
            for slot in range(first + 1, end):
                fold(state, _state(job, slot, head), heads.stride, False)
            divide(state, heads.stride, out, heads.size)
    return 0
