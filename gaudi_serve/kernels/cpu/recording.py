"""Records the decoder's calls once, as stages on fixed buffers, to be replayed for every batch."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gaudi_serve.kernels.cpu.buffers import Buffer, RowSet
from gaudi_serve.kernels.cpu.cache import Writing, write
from gaudi_serve.kernels.cpu.inputs import Inputs, plan
from gaudi_serve.kernels.cpu.lookahead import NOTHING_AHEAD, Lookahead
from gaudi_serve.kernels.cpu.matrices import Matrix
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
        self._parts: list[Any] = []  # stages, and calls of collectives
        self._free: defaultdict[tuple, list[Buffer]] = defaultdict(list)
        self.scratch: dict[Hashable, np.ndarray] = {}  # what the layers can share

    @property
    def max_rows(self) -> int:
        return len(self.inputs.token_ids)

    def new(self, use: str, width: int, dtype: type, factor: int = 1) -> Activations:
        """Each use has its own buffers, since kernels differ in how much padding they write."""
        free = self._free[use, width, dtype, factor]
        buffer = free.pop() if free else Buffer.empty(self.max_rows * factor, width, dtype)
        activations = Activations(self, buffer)
        weakref.finalize(activations, free.append, buffer)
        return activations

    def add(self, stage: Stage) -> None:
        self._parts.append(stage)

    def add_cache_write(self, job: Writing) -> None:
        """After the last one, no token can change the result of another."""
        self.add(Stage(write, job, self.inputs.num_writes, job.heads.num_kv_heads))
        self.num_attentions += 1
        if self.num_attentions == self._last_attention:
            self.rows = self.inputs.output_rows

    def add_all_reduce(self, buffer: Buffer) -> None:
        tensor, rows = torch.from_numpy(buffer.data), self.rows
        self._parts.append(lambda: _all_reduce(tensor, rows))

    def add_in_product(self, update: Activations, total: Activations) -> bool:
        """If the last stage is the product that makes `update`, it adds to `total` instead."""
        stage = self._parts[-1]
        job = stage.job if isinstance(stage, Stage) else None
        if not isinstance(job, Product) or job.out is not update.buffer:
            return False
        if job.gated or job.adds or update.update or job.x is total.buffer:
            return False
        self._parts[-1] = replace(stage, job=replace(job, out=total.buffer, adds=True))
        return True

    def normalize(self, x: Activations, norm: Norm, out: Buffer) -> None:
        update = x.update.buffer if x.update else Buffer.absent(FLOAT32)
        job = AddAndNorm(self.rows, x.buffer, update, x.update_scale, norm, out)
        self.add(Stage(add_and_norm, job, self.rows.num_bundles))
        x.update = None

    def settle(self, x: Activations, dtype: type | None = None) -> Activations:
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
        everything: list[Any] = [Stage(plan, self.inputs), *self._parts]
        calls: list[Callable[[], None]] = []
        for is_stage, parts in groupby(everything, lambda part: isinstance(part, Stage)):
            if is_stage:
                calls.append(Program(_with_lookahead(list(parts), self.inputs)).run)
            else:
                calls.extend(parts)
        return calls


def _with_lookahead(stages: list[Stage], inputs: Inputs) -> list[Stage]:
    """Tells each product about the next product and the next attention."""
    plans: dict[int, Lookahead] = {}
    waiting: dict[int, Matrix] = {}  # the products since the last attention
    for index, stage in enumerate(stages):
        job = stage.job
        if isinstance(job, Product) and len(job.matrices) == 1:  # not experts, nor adapters
            if plans:
                last = next(reversed(plans))
                plans[last] = plans[last].before_product(job.matrices[0])
            plans[index] = NOTHING_AHEAD
            waiting[index] = job.matrices[0]
        elif isinstance(job, Writing):
            matrices = list(waiting.values())
            for place, product in enumerate(waiting):
                plans[product] = plans[product].before_attention(job.cache, inputs, matrices, place)
            waiting = {}
    for index, lookahead in plans.items():
        product_job: Any = stages[index].job
        stages[index] = replace(stages[index], job=replace(product_job, lookahead=lookahead))
    return stages


def _all_reduce(tensor: torch.Tensor, rows: RowSet) -> None:
    if rows.count[0]:
        torch.distributed.all_reduce(tensor[: rows.count[0]])


class Replay:
    def __init__(
        self, model: Callable[[Recording], Activations], inputs: Inputs, dtype: type
    ) -> None:
        rehearsal = Recording(inputs, None)  # only to learn which attention is the last
        model(rehearsal)
        recording = Recording(inputs, rehearsal.num_attentions)
        self.model = model
        self.result = recording.settle(model(recording), dtype).buffer
        self.calls = recording.compile()


class Hidden:
    """A forward pass and its result.

    It runs only when the result is needed. By then the host has prepared the sampler too, so the
    helper threads go from one to the other without falling asleep.
    """

    def __init__(self, replay: Replay, outputs: NDArray[np.int64]) -> None:
        self.states = replay.result
        self.outputs = outputs  # for each of its first rows, which of the output tokens it is
        self._calls = iter(replay.calls)

    def wait(self) -> None:
        for call in self._calls:
            call()
