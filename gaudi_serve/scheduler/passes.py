"""Cuts the work that is ready into forward passes, in shapes that the worker has warmed up."""

from collections.abc import Iterable
from typing import NamedTuple

from gaudi_serve.buckets.shapes import DecodeBucket, PrefillBucket
from gaudi_serve.messages import Chunk
from gaudi_serve.scheduler.worker import Seat, Worker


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
    return Decode(rows, num_blocks, table.cover(len(rows), num_blocks))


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
    cover = table.cover if spec.static_shapes else PrefillBucket
    return Prefill(chunks, cover(num_tokens, num_blocks))
