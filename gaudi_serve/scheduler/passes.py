"""Cuts the work that is ready into forward passes, in shapes that the worker has warmed up."""

from collections.abc import Iterable
from typing import NamedTuple

from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket
from gaudi_serve.buckets.table import WEIGHT_READ
from gaudi_serve.messages import Chunk
from gaudi_serve.scheduler.worker import Seat, Worker

_ROWS_PER_ABSENTEE = 12


class Decode(NamedTuple):
    rows: list[Seat]
    num_blocks: int
    bucket: DecodeBucket | None


class Prefill(NamedTuple):
    chunks: list[Chunk]
    bucket: PrefillBucket | None


def cut_decode(worker: Worker, rows: list[Seat]) -> Decode:
    """The first rows, as many as one pass holds."""
    if not rows:
        return Decode([], 0, None)
    rows = rows[: worker.spec.max_num_batched_tokens]
    num_blocks = sum([len(seat.block_ids) for seat in rows])
    if not worker.spec.static_shapes:
        return Decode(rows, num_blocks, DecodeBucket(len(rows), num_blocks))

    table = worker.decode_buckets
    while len(rows) > table.max_size(num_blocks):
        num_blocks -= len(rows.pop().block_ids)
    # To fill a smaller bucket, a few rows sit out one step.
    options = []
    for size in range(len(rows), len(rows) - len(rows) // _ROWS_PER_ABSENTEE - 1, -1):
        options.append((table.cost(size, num_blocks) / size, size, num_blocks))
        num_blocks -= len(rows[size - 1].block_ids)
    _, size, num_blocks = min(options)
    return Decode(rows[:size], num_blocks, table.cover(size, num_blocks))


def cut_prefill(worker: Worker, seats: Iterable[Seat], num_decodes: int) -> Prefill:
    """A chunk of each of the first prompts, as many as one pass holds."""
    spec, table = worker.spec, worker.prefill_buckets
    chunks: list[Chunk] = []
    num_tokens = num_blocks = 0
    for seat in seats:
        num_context_blocks = -(-seat.num_planned // spec.block_size)
        if spec.static_shapes:
            room = table.max_size(num_blocks + num_context_blocks) - num_tokens
        else:
            room = spec.max_num_batched_tokens - num_decodes - num_tokens
        if room <= 0:
            break
        size = min(room, seat.num_admitted - seat.num_planned)
        chunks.append(Chunk(seat.number, seat.num_planned, size))
        num_tokens += size
        num_blocks += num_context_blocks
    if not chunks:
        return Prefill([], None)
    if not spec.static_shapes:
        return Prefill(chunks, PrefillBucket(num_tokens, num_blocks))
    num_padding = table.cover(num_tokens, num_blocks).num_tokens - num_tokens
    if num_padding > WEIGHT_READ and len(worker.seats) > 1:  # a lone request is never delayed
        last = chunks[-1]
        num_left = _worthwhile_remainder(worker, last, num_tokens, num_blocks)
        chunks[-1] = Chunk(last.seat, last.start, last.num_tokens - num_left)
        num_tokens -= num_left
    return Prefill(chunks, table.cover(num_tokens, num_blocks))


def _worthwhile_remainder(worker: Worker, last: Chunk, num_tokens: int, num_blocks: int) -> int:
    """Tokens to leave for the next step, where a full bucket and a second pass cost less."""
    table, end = worker.prefill_buckets, last.start + last.num_tokens
    options = [(table.cost(num_tokens, num_blocks), 0)]
    for size in table.sizes:
        if 0 < (num_left := num_tokens - size) < last.num_tokens:
            num_context_blocks = -(-(end - num_left) // worker.spec.block_size)
            cost = table.cost(size, num_blocks) + table.cost(num_left, num_context_blocks)
            options.append((cost, num_left))
    return min(options)[1]
