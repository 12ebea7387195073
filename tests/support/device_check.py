"""Runs a model on a device with no scheduler, and compares it with its reference.

Several prompts are prefilled together in small chunks, into shuffled blocks, and then decoded
greedily. Only two shapes occur, so that a device which compiles has little to do.
"""

from dataclasses import dataclass, field

import numpy as np
import torch

from gaudi_serve.kernels.interface import NO_ADAPTER, Batch, DeviceOptions, Shape
from gaudi_serve.kernels.sampling import SampleRows
from gaudi_serve.models.checkpoint import Checkpoint
from gaudi_serve.models.decoder import Decoder
from tests.support.checkpoints import reference_logits

PROMPT_LENGTHS = (41, 5, 22, 34)  # no sequence grows past 32, where the cases' LongRoPE switches
NUM_DECODES = 6
CHUNK_SIZE = 7
BLOCK_SIZE = 16
BLOCKS_EACH = 3
NUM_BLOCKS = BLOCKS_EACH * len(PROMPT_LENGTHS)
PREFILL, DECODE = Shape("prefill", 32, NUM_BLOCKS), Shape("decode", 4, NUM_BLOCKS)


@dataclass
class Sequence:
    token_ids: list
    prompt_length: int
    adapter: int
    blocks: np.ndarray
    top: list = field(default_factory=list)  # (token ids, logprobs) after each position

    @property
    def next_positions(self):
        return range(len(self.top), min(len(self.top) + CHUNK_SIZE, len(self.token_ids)))


def check_case(case, device_type, tolerance=2e-4):
    assert_equals_reference(case, generate(case.settings, device_type), tolerance)


def assert_equals_reference(case, sequences, tolerance=2e-4):
    for sequence in sequences:
        reference = [*case.adapted_references, case.reference][sequence.adapter]
        expected = reference_logits(reference, sequence.token_ids[:-1]).log_softmax(-1)
        top_ids, top = (torch.tensor(np.stack(c)) for c in zip(*sequence.top, strict=True))
        for wanted in (expected.gather(1, top_ids.long()), expected.topk(top.shape[1]).values):
            torch.testing.assert_close(top, wanted, atol=tolerance, rtol=0)
        start = sequence.prompt_length
        assert sequence.token_ids[start:] == expected[start - 1 :].argmax(-1).tolist()


def generate(settings, device_type):
    checkpoint = Checkpoint.open(settings)
    device = open_device(checkpoint, device_type)
    decoder = Decoder(checkpoint, device.kernels)
    return run_sequences(checkpoint, device, decoder, decoder.attentions, decoder.head)


def open_device(checkpoint, device_type, **changes):
    options = {
        "dtype": torch.float32,
        "cache_dtype": torch.float32,
        "block_size": BLOCK_SIZE,
        "max_model_len": BLOCKS_EACH * BLOCK_SIZE,
        "max_num_seqs": len(PROMPT_LENGTHS),
        "max_num_batched_tokens": PREFILL.num_tokens,
        "fingerprint": checkpoint.fingerprint,
    }
    return device_type(DeviceOptions(**options | changes))


def run_sequences(checkpoint, device, model, attentions, head):
    for attention in attentions:
        attention.allocate(NUM_BLOCKS)
    random = np.random.default_rng(0)
    tables = random.permutation(NUM_BLOCKS).reshape(-1, BLOCKS_EACH)
    adapters = [*range(len(checkpoint.adapter_names)), NO_ADAPTER] * len(PROMPT_LENGTHS)
    sequences = [
        Sequence(random.integers(checkpoint.vocab_size, size=n).tolist(), n, adapters[i], tables[i])
        for i, n in enumerate(PROMPT_LENGTHS)
    ]

    def step(running, shape):
        batch = _batch(running, checkpoint.long_context_start)
        hidden = device.run(model, batch, shape if device.static_shapes else None)
        [samples] = device.fetch([device.sample(hidden, head, _greedy(len(batch.token_ids)))])
        for sequence, start, end in zip(running, batch.starts, batch.starts[1:], strict=False):
            _, top_ids, top = (np.array(column[start:end]) for column in samples.logprobs)
            sequence.top += zip(top_ids, top, strict=True)
            if len(sequence.top) == len(sequence.token_ids):
                sequence.token_ids.append(int(samples.token_ids[end - 1]))

    while running := [s for s in sequences if len(s.top) < s.prompt_length]:
        step(running, PREFILL)
    for _ in range(NUM_DECODES):
        step(sequences, DECODE)
    return sequences


def _batch(sequences, long_context_start):
    tokens = []
    for s in sequences:
        is_long = long_context_start and s.prompt_length > long_context_start
        first_row = long_context_start if is_long else 0
        tokens += [(s.token_ids[p], p, first_row + p, s.adapter) for p in s.next_positions]
    return Batch(
        *np.array(tokens, np.int32).T.copy(),
        starts=np.cumsum([0, *(len(s.next_positions) for s in sequences)], dtype=np.int32),
        block_tables=np.array([s.blocks for s in sequences], np.int32),
        output_tokens=np.arange(len(tokens), dtype=np.int32),
    )


def _greedy(num_rows):
    return SampleRows(
        keys=np.zeros(num_rows, np.uint32),
        temperatures=np.zeros(num_rows, np.float32),
        top_ks=np.zeros(num_rows, np.int32),
        top_ps=np.ones(num_rows, np.float32),
        min_ps=np.zeros(num_rows, np.float32),
        wants_logprobs=np.ones(num_rows, np.bool_),
    )
