"""The portable sampler against `kernels.sampling`'s definition, written out a row at a time."""

import numpy as np
import pytest
import torch

from gaudi_serve.kernels.interface import DeviceOptions, HeadWeights
from gaudi_serve.kernels.portable import sampler
from gaudi_serve.kernels.portable.device import Hidden, PortableDevice
from gaudi_serve.kernels.sampling import NO_TOKEN, TOKEN_STRIDE, LogitEdits, SampleRows, mix

VOCAB_SIZE = 77


def sample(logits, rows):
    device = PortableDevice(DeviceOptions(torch.float32, torch.float32, 16, 64, 4, 64, "sampler"))
    head = device.kernels.head(HeadWeights(torch.eye(logits.shape[1])))
    hidden = Hidden(torch.tensor(logits, dtype=torch.float32), np.arange(len(logits)))
    return device.fetch([device.sample(hidden, head, rows)])[0]


def plain_rows(num_rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, **features):
    return SampleRows(
        keys=mix(np.arange(num_rows, dtype=np.uint32)),
        temperatures=np.broadcast_to(np.float32(temperature), num_rows),
        top_ks=np.broadcast_to(np.int32(top_k), num_rows),
        top_ps=np.broadcast_to(np.float32(top_p), num_rows),
        min_ps=np.broadcast_to(np.float32(min_p), num_rows),
        **features,
    )


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def define(logits, rows, row):
    if rows.forced_token_ids[row] != NO_TOKEN:
        return rows.forced_token_ids[row]
    logits = logits.astype(np.float64)
    for edited_row, token, bias, penalty, offset in zip(*rows.edits, strict=True):
        if edited_row == row:
            logit = logits[token] + bias
            logits[token] = (logit / penalty if logit > 0 else logit * penalty) + offset
    allowed = np.unpackbits(rows.allowed[row].view(np.uint8), bitorder="little")[:VOCAB_SIZE]
    logits[allowed == 0] = -np.inf
    if rows.temperatures[row] == 0:
        return logits.argmax()
    logits /= rows.temperatures[row]
    logits[softmax(logits) < rows.min_ps[row] * softmax(logits).max()] = -np.inf
    if rows.top_ks[row]:
        logits[(logits > logits[:, None]).sum(1) >= rows.top_ks[row]] = -np.inf
    logits[(logits > logits[:, None]) @ softmax(logits) >= rows.top_ps[row]] = -np.inf
    bits = mix(rows.keys[row] ^ (np.arange(VOCAB_SIZE, dtype=np.uint32) * np.uint32(TOKEN_STRIDE)))
    return (logits - np.log(-np.log(((bits >> 9) + 0.5) / 2**23))).argmax()


@pytest.mark.parametrize("num_rows", [1, 3, 32, 33, 150])
def test_every_feature_follows_the_definition(num_rows, monkeypatch):
    monkeypatch.setattr(sampler, "EDITS_PER_ROW", 5)  # so that edits take several passes
    random = np.random.default_rng(num_rows)

    def pick(*choices, size=num_rows):
        return random.choice(np.array(choices, np.float32), size)

    logits = np.round(random.normal(size=(num_rows, VOCAB_SIZE)) * 8) / 4  # with many ties
    places = [axis.astype(np.int32) for axis in np.nonzero(random.random(logits.shape) < 0.2)]
    values = [pick(*c, size=len(places[0])) for c in [(0, 2, -np.inf), (1, 2, 0.5), (0, -1)]]
    rows = plain_rows(
        num_rows,
        *(pick(0, 0.6, 1.7), pick(0, 1, 5, 999), pick(1, 0.9, 0.3), pick(0, 0.1, 1)),
        edits=LogitEdits(*places, *values),
        allowed=random.integers(-(2**31), 2**31, (num_rows, 3), np.int32),
        wants_logprobs=np.ones(num_rows, np.bool_),
        forced_token_ids=pick(NO_TOKEN, NO_TOKEN, NO_TOKEN, 7).astype(np.int32),
    )
    token_ids, (chosen, top_ids, top) = sample(logits, rows)
    assert token_ids.tolist() == [define(logits[row], rows, row) for row in range(num_rows)]
    logprobs = np.log([softmax(row) for row in logits])
    np.testing.assert_allclose(chosen, logprobs[range(num_rows), token_ids], atol=1e-5)
    np.testing.assert_allclose(top, -np.sort(-logprobs)[:, :20], atol=1e-5)
    np.testing.assert_allclose(top, np.take_along_axis(logprobs, top_ids, 1), atol=1e-5)


def test_draws_follow_the_softmax():
    probabilities = np.array([0.5, 0.3, 0.15, 0.05])
    token_ids, _ = sample(np.tile(np.log(probabilities), (4000, 1)), plain_rows(4000))
    np.testing.assert_allclose(np.bincount(token_ids) / 4000, probabilities, atol=0.025)


@pytest.mark.parametrize("extreme", [{"temperature": 1e-37}, {"top_p": 1e-30}, {"top_p": 0}])
def test_extreme_settings_pick_the_likeliest(extreme):
    token_ids, _ = sample(np.tile([100.0, 100.5, 99], (20, 1)), plain_rows(20, **extreme))
    assert set(token_ids) == {1}


def test_a_row_with_no_winner_fails_alone():
    logits = np.array([[0, 9], [np.nan, 9], [np.inf, 0], [0, 9]])
    rows = plain_rows(4, temperature=0, allowed=np.array([[3], [3], [3], [0]], np.int32))
    assert sample(logits, rows).token_ids.tolist() == [1, NO_TOKEN, NO_TOKEN, NO_TOKEN]


def test_no_rows_give_no_tokens():
    assert sample(np.zeros((0, 2)), plain_rows(0)).token_ids.tolist() == []
