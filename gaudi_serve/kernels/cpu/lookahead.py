"""What a product prefetches while it computes.

First, the panel that its thread will take next. Second, cached keys and values: a batch of decodes
multiplies with memory half idle, and then attends with the arithmetic idle. So the products between
two attentions bring in the blocks of the second, a piece in each task, but no more
than memory has time for.
"""

from dataclasses import dataclass, replace

import numpy as np

from gaudi_serve.kernels.cpu.ahead import Ahead, Detour, soon
from gaudi_serve.kernels.cpu.buffers import MATRIX, NUM_ROWS, RUN_FIELDS, Runs, counter
from gaudi_serve.kernels.cpu.cache import Cache
from gaudi_serve.kernels.cpu.inputs import Inputs
from gaudi_serve.kernels.cpu.matrices import Matrix
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, present
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.threads import Thread, share_start

_BUSY_ROWS = 10  # with so few, a product keeps memory busy by itself


@dataclass(frozen=True, eq=False)
class Lookahead(Struct):
    next_starts: Pointer  # the next product's panels, if they are known
    num_next_panels: int
    cache_address: int  # the next attention's
    block_bytes: int
    blocks: Pointer  # those that it will read, in the order of its tasks
    num_blocks: Pointer
    earlier_part: float  # of the arithmetic between two attentions: what earlier products do
    part: float  # and what this one does
    panel_bytes: int

    def before_product(self, matrix: Matrix) -> "Lookahead":
        return replace(self, next_starts=matrix.starts, num_next_panels=matrix.num_panels)

    def before_attention(
        self, cache: Cache, inputs: Inputs, matrices: list[Matrix], place: int
    ) -> "Lookahead":
        sizes = [matrix.words.nbytes for matrix in matrices]
        return replace(
            self,
            cache_address=cache.data.ctypes.data,
            block_bytes=cache.data[0].nbytes,
            blocks=inputs.reads,
            num_blocks=inputs.num_reads,
            earlier_part=sum(sizes[:place]) / sum(sizes),
            part=sizes[place] / sum(sizes),
            panel_bytes=sizes[place] // matrices[place].num_panels,
        )


NOTHING_AHEAD = Lookahead(
    np.empty(0, np.int64), 0, 0, 0, np.empty(0, np.int32), counter(), 0.0, 1.0, 0
)


@inline
def extent(starts: Pointer, panel: int) -> Ahead:
    return soon(starts[panel], starts[panel + 1] - starts[panel])


@inline
def look_ahead(
    plan: Lookahead, runs: Runs, matrices: list[Matrix], task: int, thread: Thread
) -> Ahead:
    num_panels, num_runs = matrices[0].num_panels, runs.count[0]
    num_tasks = num_runs * num_panels
    if task + 1 not in (num_tasks, share_start(num_tasks, thread.index + 1, thread)):
        index, panel = divmod(task + 1, num_panels)
        ahead = extent(matrices[runs.table[index * RUN_FIELDS + MATRIX]].starts, panel)
    elif present(plan.next_starts):
        first = share_start(num_runs * plan.num_next_panels, thread.index, thread)
        ahead = extent(plan.next_starts, first % plan.num_next_panels)
    else:
        ahead = soon(matrices[0].starts[0], 0)
    later, num_later_bytes = _cached_piece(plan, num_tasks, runs.table[NUM_ROWS], task, thread)
    if num_later_bytes:
        return Ahead(ahead.address, ahead.num_bytes, later, num_later_bytes)
    return ahead


@inline
def _cached_piece(
    plan: Lookahead, num_tasks: int, num_rows: int, task: int, thread: Thread
) -> tuple[Detour, int]:
    """The task's part of its thread's blocks, in proportion to its part of the arithmetic."""
    first_task, num_turns = _share(num_tasks, thread)
    first_block, num_blocks = _share(plan.num_blocks[0], thread)
    turn = task - first_task
    if num_rows <= _BUSY_ROWS or num_blocks == 0 or not 0 <= turn < num_turns:
        return Detour(0, 0, 0), 0
    spare_bytes = plan.panel_bytes * num_turns * (num_rows - _BUSY_ROWS) / _BUSY_ROWS / plan.part
    num_bytes = min(num_blocks * plan.block_bytes, spare_bytes)
    size = num_bytes * plan.part / num_turns
    index, offset = divmod(int(num_bytes * plan.earlier_part + turn * size), plan.block_bytes)
    block = plan.blocks[first_block + min(index, num_blocks - 1)]
    following = plan.blocks[first_block + min(index + 1, num_blocks - 1)]
    start, gap = plan.cache_address + block * plan.block_bytes, following - block - 1
    piece = Detour(start + offset, start + plan.block_bytes, gap * plan.block_bytes)
    return piece, min(int(size), 2 * plan.block_bytes - offset)


@inline
def _share(count: int, thread: Thread) -> tuple[int, int]:
    first = share_start(count, thread.index, thread)
    return first, share_start(count, thread.index + 1, thread) - first
