"""What warm-up runs: which shapes, in which order, on which inputs."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gaudi_serve.buckets.shapes import Buckets
from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, Device, Shape
from gaudi_serve.kernels.sampling import LogitEdits, SampleRows
from gaudi_serve.messages import Progress

_ZERO = np.zeros(1, np.int32)
_HALF = np.full(1, 0.5, np.float32)

ONE_TOKEN = Batch(  # which a device pads to any shape
    token_ids=_ZERO,
    positions=_ZERO,
    rotary_rows=_ZERO,
    adapters=np.full(1, NO_ADAPTER, np.int32),
    starts=np.arange(2, dtype=np.int32),
    block_tables=np.zeros((1, 1), np.int32),
    output_tokens=_ZERO,
)


def shapes_for(device: Device, buckets: Buckets) -> Sequence[Shape | None]:
    """Largest first, so that the smaller ones reuse its memory."""
    if not device.static_shapes:
        return [None]
    prefill, decode = _shapes(buckets)
    return prefill + decode if device.compiles_shapes else [prefill[-1], decode[-1]]


def largest_shapes(buckets: Buckets) -> list[Shape]:
    """For each phase, the shape with the most tokens and the shape with the most blocks."""
    shapes = [
        shape
        for phase in _shapes(buckets)
        for shape in (phase[0], max(phase, key=lambda shape: shape.num_blocks))
    ]
    return list(dict.fromkeys(shapes))


def _shapes(buckets: Buckets) -> tuple[list[Shape], list[Shape]]:
    return (
        sorted((Shape("prefill", *bucket) for bucket in buckets.prefill), reverse=True),
        sorted((Shape("decode", *bucket) for bucket in buckets.decode), reverse=True),
    )


def sampler_variants(vocab_size: int) -> list[SampleRows]:
    """A greedy row, a plain draw, and a draw that uses every feature."""
    plain = SampleRows(_ZERO.astype(np.uint32), _HALF, _ZERO, _HALF, _HALF)
    full = replace(
        plain,
        top_ks=_ZERO + 1,
        edits=LogitEdits(_ZERO, _ZERO, _HALF, _HALF, _HALF),
        allowed=np.full((1, -(-vocab_size // 32)), -1, np.int32),
        wants_logprobs=np.ones(1, np.bool_),
        forced_token_ids=_ZERO,
    )
    return [replace(plain, temperatures=0 * _HALF), plain, full]


def with_progress(
    shapes: Sequence[Shape | None], on_progress: Callable[[Progress], None]
) -> Iterator[Shape | None]:
    started = time.monotonic()
    on_progress(Progress("warm-up", 0, len(shapes)))
    for done, shape in enumerate(shapes, 1):
        yield shape
        seconds_left = (time.monotonic() - started) / done * (len(shapes) - done)
        on_progress(Progress("warm-up", done, len(shapes), seconds_left))
