"""A batch in fixed arrays, and its division into the tasks of attention.

Tokens become *rows* in a new order: those that will be sampled come first. So the last layer needs
no gather to leave the others out, only a smaller count. Within each part they go by adapter.

A sequence's context is cut into *spans* of whole blocks, at fixed positions. A *visit* is a few
queries that read the same keys and values together:

- neighbouring tokens of a prompt visit all their spans, one after another;
- a *decode* visits each span apart, so that cores can share a long context, and with the decodes of
  other sequences that have the same blocks there, so that a prefix is read once. It is a sequence's
  lone token, or its few tokens if the whole batch has few more tokens than sequences.

A decode's token has a *slot* for each span, where the visit leaves its result.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.kernels.cpu.buffers import MAX_RUN_ROWS, RUN_FIELDS, RowSet, counter
from gaudi_serve.kernels.cpu.native import memory
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.threads import Thread
from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, DeviceOptions

MAX_SPAN = 256
MAX_VISITORS = 16
_MAX_READS = 1 << 14
_FEW_VISITORS = 4  # with more, a visit has time to prefetch its own blocks
FIRST_QUERY, NUM_QUERIES, SEQUENCE, START, END, VISIT_FIELDS = range(6)
FIRST_TOKEN, NUM_TOKENS, BLOCK, WRITE_FIELDS = range(4)


@dataclass(frozen=True, eq=False)
class Inputs(Struct):
    block_size: int
    span: int
    max_blocks: int
    max_slots: int
    all_rows: RowSet
    output_rows: RowSet
    token_rows: Pointer  # [tokens]: each token's row
    token_ids: Pointer  # [rows]
    positions: Pointer  # [rows]
    rotary_rows: Pointer  # [rows]
    num_sequences: Pointer
    starts: Pointer  # [sequences + 1], in tokens
    block_tables: Pointer  # [sequences, max_blocks]
    # `plan` fills the rest.
    num_writes: Pointer
    writes: Pointer  # [writes, WRITE_FIELDS]: the new tokens of one block
    num_visits: Pointer
    visits: Pointer  # [visits, VISIT_FIELDS]
    queries: Pointer  # the rows of all visits, end to end
    first_slots: Pointer  # [rows]
    num_slots: Pointer  # [rows]
    num_reads: Pointer
    reads: Pointer  # the first blocks that decodes visit, for `lookahead`
    next_starts: Pointer  # [sequences]: where a decode's next visit starts

    @classmethod
    def empty(cls, options: DeviceOptions, num_rows: int) -> "Inputs":
        def integers(*shape: int) -> NDArray[np.int32]:
            return memory.reserve(shape, np.int32, huge_pages=False)

        span = MAX_SPAN // options.block_size * options.block_size
        max_blocks = -(-options.max_model_len // options.block_size)
        max_spans = -(-options.max_model_len // span)
        max_slots = num_rows + (options.max_num_seqs + MAX_VISITORS) * max_spans
        return cls(
            options.block_size,
            span,
            max_blocks,
            max_slots,
            all_rows=RowSet.empty(num_rows),
            output_rows=RowSet.empty(num_rows),
            token_rows=integers(num_rows),
            token_ids=integers(num_rows),
            positions=integers(num_rows),
            rotary_rows=integers(num_rows),
            num_sequences=counter(),
            starts=integers(options.max_num_seqs + 1),
            block_tables=integers(options.max_num_seqs, max_blocks),
            num_writes=counter(),
            writes=integers(num_rows, WRITE_FIELDS),
            num_visits=counter(),
            visits=integers(max_slots, VISIT_FIELDS),
            queries=integers(max_slots),
            first_slots=integers(num_rows),
            num_slots=integers(num_rows),
            num_reads=counter(),
            reads=integers(_MAX_READS),
            next_starts=integers(options.max_num_seqs),
        )

    def fill(self, batch: Batch, *, with_adapters: bool) -> NDArray[np.int64]:
        """Says which of the output tokens each of the first rows is."""
        num_tokens, num_outputs = len(batch.token_ids), len(batch.output_tokens)
        outputs = np.arange(num_tokens)
        order: slice | NDArray[np.int64] = slice(num_tokens)
        if with_adapters or num_outputs < num_tokens:
            unsampled = np.ones(num_tokens, np.bool_)
            unsampled[batch.output_tokens] = False
            order = np.lexsort((batch.adapters, unsampled))
            outputs = np.searchsorted(batch.output_tokens, order[:num_outputs])
        self.token_rows[order] = np.arange(num_tokens)
        self.token_ids[:num_tokens] = batch.token_ids[order]
        self.positions[:num_tokens] = batch.positions[order]
        self.rotary_rows[:num_tokens] = batch.rotary_rows[order]
        self.num_sequences[0] = num_sequences = len(batch.starts) - 1
        self.starts[: num_sequences + 1] = batch.starts
        tables = batch.block_tables[:num_sequences, : self.max_blocks]
        self.block_tables[:num_sequences, : tables.shape[1]] = tables
        for rows, count in ((self.all_rows, num_tokens), (self.output_rows, num_outputs)):
            rows.resize(count)
            if with_adapters:
                rows.adapter_runs.fill(_adapter_runs(batch.adapters[order][:count]))
        return outputs


def _adapter_runs(adapters: NDArray[np.int32]) -> NDArray[np.int64]:
    edges = np.flatnonzero(np.diff(adapters, prepend=NO_ADAPTER - 1, append=NO_ADAPTER - 1))
    runs = [
        (first, min(MAX_RUN_ROWS, end - first), adapters[first])
        for start, end in pairwise(edges)
        for first in range(start, end, MAX_RUN_ROWS)
        if adapters[first] != NO_ADAPTER
    ]
    return np.array(runs, np.int64).reshape(-1, RUN_FIELDS)


@inline
def blocks_of(inputs: Inputs, sequence: int, position: int) -> Pointer:
    return inputs.block_tables + (sequence * inputs.max_blocks + position // inputs.block_size)


def plan(inputs: Inputs, _task: int, _thread: Thread) -> int:
    inputs.num_writes[0] = inputs.num_visits[0] = inputs.num_reads[0] = num_slots = 0
    has_few_extras = inputs.all_rows.count[0] - inputs.num_sequences[0] < MAX_VISITORS
    for sequence in range(inputs.num_sequences[0]):
        first, end = inputs.starts[sequence], inputs.starts[sequence + 1]
        is_decode = has_few_extras or end - first == 1
        _plan_writes(inputs, sequence)
        for token in range(first, end):
            row = inputs.token_rows[token]
            count = inputs.positions[row] // inputs.span + 1 if is_decode else 1
            inputs.first_slots[row], inputs.num_slots[row] = num_slots, count
            num_slots += count
        inputs.next_starts[sequence] = 0 if is_decode else -1
        for token in range(first, first if is_decode else end):
            if (token - first) % MAX_VISITORS == 0:
                _begin_visit(inputs, sequence, 0)
            _join_visit(inputs, token, inputs.max_blocks * inputs.block_size)
    for sequence in range(inputs.num_sequences[0]):
        _plan_decode(inputs, sequence)
    return 0


@inline
def _position(inputs: Inputs, token: int) -> int:
    return inputs.positions[inputs.token_rows[token]]


@inline
def _plan_writes(inputs: Inputs, sequence: int) -> None:
    token, end = np.int64(inputs.starts[sequence]), inputs.starts[sequence + 1]
    while token < end:
        position = _position(inputs, token)
        write = inputs.writes + inputs.num_writes[0] * WRITE_FIELDS
        write[FIRST_TOKEN], write[BLOCK] = token, blocks_of(inputs, sequence, position)[0]
        write[NUM_TOKENS] = min(end - token, inputs.block_size - position % inputs.block_size)
        inputs.num_writes[0] += 1
        token += write[NUM_TOKENS]


@inline
def _plan_decode(inputs: Inputs, sequence: int) -> None:
    """Earlier sequences may have taken it along on its first visits."""
    if inputs.next_starts[sequence] < 0:
        return
    last = _position(inputs, inputs.starts[sequence + 1] - 1)
    for start in range(inputs.next_starts[sequence], last + 1, inputs.span):
        visit = _begin_visit(inputs, sequence, start)
        for other in range(sequence, inputs.num_sequences[0]):
            tokens = range(inputs.starts[other], inputs.starts[other + 1])
            if visit[NUM_QUERIES] == MAX_VISITORS:
                break
            fits = visit[NUM_QUERIES] + len(tokens) <= MAX_VISITORS
            if other == sequence or (fits and _shares_span(inputs, sequence, other, start)):
                for token in tokens:
                    if _position(inputs, token) >= start:
                        _join_visit(inputs, token, start + inputs.span)
                inputs.next_starts[other] = start + inputs.span
        end = start if visit[NUM_QUERIES] > _FEW_VISITORS else visit[END]
        for position in range(start, end, inputs.block_size):
            if inputs.num_reads[0] < _MAX_READS:
                inputs.reads[inputs.num_reads[0]] = blocks_of(inputs, sequence, position)[0]
                inputs.num_reads[0] += 1


@inline
def _shares_span(inputs: Inputs, sequence: int, other: int, start: int) -> bool:
    if inputs.next_starts[other] != start:
        return False
    positions = _position(inputs, inputs.starts[sequence]), _position(inputs, inputs.starts[other])
    if min(positions) < start + inputs.span:
        return False
    ours, theirs = blocks_of(inputs, sequence, start), blocks_of(inputs, other, start)
    index, num_blocks = 0, inputs.span // inputs.block_size
    while index < num_blocks and ours[index] == theirs[index]:
        index += 1
    return index == num_blocks


@inline
def _begin_visit(inputs: Inputs, sequence: int, start: int) -> Pointer:
    visit = inputs.visits + inputs.num_visits[0] * VISIT_FIELDS
    last = visit + -VISIT_FIELDS
    visit[FIRST_QUERY] = last[FIRST_QUERY] + last[NUM_QUERIES] if inputs.num_visits[0] else 0
    visit[NUM_QUERIES], visit[SEQUENCE], visit[START] = 0, sequence, start
    inputs.num_visits[0] += 1
    return visit


@inline
def _join_visit(inputs: Inputs, token: int, limit: int) -> None:
    visit = inputs.visits + (inputs.num_visits[0] - 1) * VISIT_FIELDS
    inputs.queries[visit[FIRST_QUERY] + visit[NUM_QUERIES]] = inputs.token_rows[token]
    visit[NUM_QUERIES] += 1
    visit[END] = min(_position(inputs, token) + 1, limit)
