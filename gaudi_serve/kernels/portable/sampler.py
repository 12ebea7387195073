"""Samples any number of rows, with any features, in a closed set of shapes.

Rows go in groups of a few fixed widths. Each stage is a graph of its own for each width, so a
group skips the stages that it does not need, and no mix of features calls for a new graph.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gaudi_serve.kernels.interface import HeadWeights
from gaudi_serve.kernels.portable import logits as stages
from gaudi_serve.kernels.portable.backend import Backend
from gaudi_serve.kernels.sampling import NO_TOKEN, LogitEdits, SampledLogprobs, SampleRows, Samples

EDITS_PER_ROW = 512  # in one pass, on average; a group with more takes several


class PendingGroup(NamedTuple):
    num_rows: int
    results: list[Tensor]  # the token ids, and then the fields of `SampledLogprobs` if asked for


class Sampler:
    def __init__(self, backend: Backend, widths: Sequence[int]) -> None:
        self._backend = backend
        self._widths = sorted(widths)
        self._project = backend.compile(stages.project)
        self._edit = backend.compile(stages.edit)
        self._restrict = backend.compile(stages.restrict)
        self._temper = backend.compile(stages.temper)
        self._truncate = backend.compile(stages.truncate)
        self._perturb = backend.compile(stages.perturb)
        self._choose = backend.compile(stages.choose)
        self._score = backend.compile(stages.score)

    def start(
        self, hidden: Tensor, tokens: NDArray[np.int32], head: HeadWeights, rows: SampleRows
    ) -> list[PendingGroup]:
        """Sample row i from hidden[tokens[i]]."""
        widest = self._widths[-1]
        return [
            self._start_group(hidden, tokens, head, rows, range(len(tokens))[at : at + widest])
            for at in range(0, len(tokens), widest)
        ]

    def warm_up(self, hidden: Tensor, head: HeadWeights) -> None:
        """Run every stage at every width."""
        for width in reversed(self._widths):
            zeros, halves = np.zeros(width, np.int32), np.full(width, 0.5, np.float32)
            rows = SampleRows(
                keys=zeros.view(np.uint32),
                temperatures=halves,
                top_ks=zeros,
                top_ps=halves,
                min_ps=halves,
                edits=LogitEdits(zeros, zeros, halves, halves, halves),
                allowed=np.ones((width, -(-len(head.weight) // 32)), np.int32),
                wants_logprobs=np.ones(width, np.bool_),
            )
            self.start(hidden, zeros, head, rows)

    def fetch(self, pending: Sequence[list[PendingGroup]]) -> list[Samples]:
        def copy(group: PendingGroup) -> PendingGroup:
            return group._replace(results=[t.to("cpu", non_blocking=True) for t in group.results])

        on_host = [list(map(copy, groups)) for groups in pending]
        self._backend.synchronize()
        return list(map(_join, on_host))

    def _start_group(
        self, hidden: Tensor, tokens: NDArray, head: HeadWeights, rows: SampleRows, group: range
    ) -> PendingGroup:
        width = next(width for width in self._widths if width >= len(group))
        members = _repeat_last(group, width)

        def column(values: NDArray) -> Tensor:
            return self._backend.upload(values[members])

        raw, is_finite = self._project(hidden, column(tokens), head)
        logits = raw
        if rows.edits is not None:
            for edits in self._batch_edits(rows.edits, group, width, raw.shape[1]):
                logits = self._edit(logits, *edits)
        if rows.allowed is not None:
            logits = self._restrict(logits, column(rows.allowed))
        if rows.temperatures[members].any():
            temperatures = column(rows.temperatures)
            logits = self._temper(logits, temperatures, column(rows.min_ps))
            if rows.top_ks[members].any() or (rows.top_ps[members] < 1).any():
                logits = self._truncate(logits, column(rows.top_ks), column(rows.top_ps))
            logits = self._perturb(logits, column(rows.keys.view(np.int32)), temperatures)
        forced = rows.forced_token_ids
        if forced is None:
            forced = np.full(len(tokens), NO_TOKEN, np.int32)
        winners = self._choose(logits, is_finite, column(forced))
        scores = () if rows.wants_logprobs is None else self._score(raw, winners)
        return PendingGroup(len(group), [winners, *scores])

    def _batch_edits(
        self, edits: LogitEdits, group: range, width: int, vocab_size: int
    ) -> Iterator[list[Tensor]]:
        size = width * EDITS_PER_ROW
        first, end = np.searchsorted(edits.rows, [group.start, group.stop])
        for at in range(first, end, size):
            batch = _repeat_last(range(at, min(at + size, end)), size)
            places = (edits.rows[batch] - group.start) * vocab_size + edits.token_ids[batch]
            columns = (places, edits.biases[batch], edits.penalties[batch], edits.offsets[batch])
            yield [self._backend.upload(values) for values in columns]


def _repeat_last(indices: range, size: int) -> NDArray[np.intp]:
    return np.minimum(np.arange(indices.start, indices.start + size), indices[-1])


def _join(groups: list[PendingGroup]) -> Samples:
    if not groups:
        return Samples(np.empty(0, np.int32), None)
    trimmed = ([result.numpy()[:num_rows] for result in results] for num_rows, results in groups)
    token_ids, *scores = map(np.concatenate, zip(*trimmed, strict=True))
    return Samples(token_ids, SampledLogprobs(*scores) if scores else None)
