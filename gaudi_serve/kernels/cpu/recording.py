"""Records the decoder's calls once, as stages on fixed buffers, to be replayed for every batch."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from gaudi_serve.kernels.cpu.buffers import Buffer, RowSet
from gaudi_serve.kernels.cpu.inputs import Inputs, plan
from gaudi_serve.kernels.cpu.native.threads import Program, Stage
from gaudi_serve.kernels.cpu.numbers import FLOAT32
from gaudi_serve.kernels.cpu.products import Product
from gaudi_serve.kernels.cpu.rowwise import AddAndNorm, Norm, add_and_norm

_COPY = Norm.of(None)


@dataclass(eq=False)
class Activations:
    """Its buffer is free for a later stage once the decoder has dropped this object."""

    recording: "Recording"
    buffer: Buffer
    update: "Activations | None" = None  # still to be added, by the stage that reads the sum
    update_scale: float = 1.0


class Recording:
    def __init__(self, inputs: Inputs, num_attentions: int | None) -> None:
        self.inputs = inputs
        self.rows = inputs.all_rows  # those that the stages from here on compute
        self.num_attentions = 0
        self._last_attention = num_attentions
        self._parts: list[list[Stage] | Callable[[], None]] = [[Stage(plan, inputs)]]
        self._free: defaultdict[Hashable, list[Buffer]] = defaultdict(list)
        self.scratch: dict[Hashable, np.ndarray] = {}  # what the layers can share

    @property
    def max_rows(self) -> int:
        return len(self.inputs.token_ids)

    def new(self, use: str, width: int, dtype: type[np.generic], factor: int = 1) -> Activations:
        """Each use has its own buffers, since kernels differ in how much padding they write."""
        free = self._free[use, width, dtype, factor]
        buffer = free.pop() if free else Buffer.empty(self.max_rows * factor, width, dtype)
        activations = Activations(self, buffer)
        weakref.finalize(activations, free.append, buffer)
        return activations

    def add(self, stage: Stage) -> None:
        if not isinstance(self._parts[-1], list):
            self._parts.append([])
        assert isinstance(self._parts[-1], list)
        self._parts[-1].append(stage)

    def add_cache_write(self, stage: Stage) -> None:
        """After the last one, no token can change the result of another."""
        self.add(stage)
        self.num_attentions += 1
        if self.num_attentions == self._last_attention:
            self.rows = self.inputs.output_rows

    def add_all_reduce(self, buffer: Buffer) -> None:
        tensor, rows = torch.from_numpy(buffer.data), self.rows
        self._parts.append(lambda: _all_reduce(tensor, rows))

    def normalize(self, x: Activations, norm: Norm, out: Buffer) -> None:
        update = x.update.buffer if x.update else Buffer.absent(FLOAT32)
        job = AddAndNorm(self.rows, x.buffer, update, x.update_scale, norm, out)
        self.add(Stage(add_and_norm, job, self.rows.num_bundles))
        x.update = None

    def settle(self, x: Activations, dtype: type[np.generic] | None = None) -> Activations:
        """`x` with nothing left to add, and in that format."""
        if dtype and x.buffer.data.dtype != dtype:
            out = self.new("norm", x.buffer.width, dtype)
            self.normalize(x, _COPY, out.buffer)
            return out
        if x.update:
            self.normalize(x, _COPY, Buffer.absent(FLOAT32))
        return x

    def compile(self) -> list[Callable[[], None]]:
        """Everything between two collectives is one call."""
        jobs = [stage.job for part in self._parts if isinstance(part, list) for stage in part]
        for product, following in pairwise(job for job in jobs if isinstance(job, Product)):
            product.precede(following)
        return [Program(part).run if isinstance(part, list) else part for part in self._parts]


def _all_reduce(tensor: torch.Tensor, rows: RowSet) -> None:
    if rows.count[0]:
        torch.distributed.all_reduce(tensor[: rows.count[0]])


class Replay:
    def __init__(
        self, model: Callable[[Recording], Activations], inputs: Inputs, dtype: type[np.generic]
    ) -> None:
        rehearsal = Recording(inputs, None)  # only to learn which attention is the last
        model(rehearsal)
        recording = Recording(inputs, rehearsal.num_attentions)
        self.model = model
        self.result = recording.settle(model(recording), dtype).buffer
        self._calls = recording.compile()

    def run(self) -> None:
        for call in self._calls:
            call()
