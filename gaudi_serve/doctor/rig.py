"""Runs a few sequences through any device, and reads the result through its sampler."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, Device, Head, Shape
from gaudi_serve.kernels.sampling import NO_TOKEN, SampleRows, Samples

# Every test model has these sizes, so that they all share the sampler's graphs.
VOCAB_SIZE = 512
NUM_FEATURES = 256
MAX_TOKENS = 256
MAX_SEQUENCES = 16

Model = Callable[[Any], Any]


def make_batch(chunks: Sequence[range], block_size: int, num_adapters: int = 0) -> Batch:
    """Those positions of each sequence. The sequences' blocks interleave."""
    lengths = list(map(len, chunks))
    sequences = np.repeat(np.arange(len(chunks)), lengths)
    positions = np.concatenate(chunks, dtype=np.int32)
    width = -(-MAX_TOKENS // block_size)
    tables = np.arange(len(chunks))[:, None] + len(chunks) * np.arange(width)
    return Batch(
        token_ids=((positions * 37 + sequences * 101) % VOCAB_SIZE).astype(np.int32),
        positions=positions,
        rotary_rows=positions,
        adapters=np.where(sequences < num_adapters, sequences, NO_ADAPTER).astype(np.int32),
        starts=np.cumsum([0, *lengths], dtype=np.int32),
        block_tables=tables.astype(np.int32),
        output_tokens=np.arange(len(positions), dtype=np.int32),
    )


def sample(
    device: Device, model: Model, head: Head, batch: Batch, shape: Shape, rows: SampleRows
) -> Samples:
    hidden = device.run(model, batch, shape if device.static_shapes else None)
    return device.fetch([device.sample(hidden, head, rows)])[0]


def read_logprobs(device: Device, model: Model, head: Head, batch: Batch, shape: Shape) -> NDArray:
    """[tokens, 21]: the logprob of one set token, then the top ones. NaN after an overflow."""
    zeros = np.zeros(len(batch.token_ids), np.float32)
    rows = SampleRows(
        keys=zeros.view(np.uint32),
        temperatures=zeros,
        top_ks=zeros.view(np.int32),
        top_ps=zeros + 1,
        min_ps=zeros,
        wants_logprobs=zeros == 0,
        forced_token_ids=batch.positions,
    )
    token_ids, logprobs = sample(device, model, head, batch, shape, rows)
    assert logprobs is not None
    values = np.column_stack([logprobs.chosen, logprobs.top])
    return np.where(token_ids[:, None] == NO_TOKEN, np.nan, values)


def worst_row_error(actual: NDArray, expected: NDArray) -> float:
    """The largest root mean square of a row's differences. A NaN must be matched by a NaN."""
    if not np.array_equal(np.isnan(actual), np.isnan(expected)):
        return np.inf
    return float(np.sqrt(np.mean(np.nan_to_num(actual - expected) ** 2, axis=1)).max())
