"""What a product prefetches while it computes.

First, the panel that its thread will take next. Second, cached keys and values: a batch of decodes
multiplies with memory half idle, and then attends with the arithmetic idle. So the products between
two attentions bring in the blocks of the second, a piece in each task, but no more
than memory has time for.
"""

from dataclasses import dataclass, replace

import numpy as np

from gaudi_serve.kernels.cpu.buffers import MATRIX, NUM_ROWS, RUN_FIELDS, Runs, counter
from gaudi_serve.kernels.cpu.cache import Cache
from gaudi_serve.kernels.cpu.inputs import Inputs
from gaudi_serve.kernels.cpu.matrices import Matrix
from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import Pointer, present
from gaudi_serve.kernels.cpu.native.structs import Struct
from gaudi_serve.kernels.cpu.native.threads import Thread, share_start
from gaudi_serve.kernels.cpu.tiles import Ahead, soon

_BUSY_ROWS = 16  # with so few, a product keeps memory busy by itself


@dataclass(frozen=True, eq=False)
class Lookahead(Struct):
    next_starts: Pointer  # the next product's panels, if they are known
    num_next_panels: int
    cache_address: int  # the next attention's
    block_bytes: int
    blocks: Pointer  # those that it will read, in the order of its tasks
    num_blocks: Pointer
    num_earlier_panels: int  # in the products since the last attention
    num_panels: int  # in all products from there to the next
    panel_bytes: int  # their mean

    def before_product(self, matrix: Matrix) -> "Lookahead":
        return replace(self, next_starts=matrix.starts, num_next_panels=matrix.num_panels)

    def before_attention(
        self, cache: Cache, inputs: Inputs, earlier: list[Matrix], matrices: list[Matrix]
    ) -> "Lookahead":
        num_panels = sum(matrix.num_panels for matrix in matrices)
        return replace(
            self,
            cache_address=cache.data.ctypes.data,
            block_bytes=cache.data[0].nbytes,
            blocks=inputs.reads,
            num_blocks=inputs.num_reads,
            num_earlier_panels=sum(matrix.num_panels for matrix in earlier),
            num_panels=num_panels,
            panel_bytes=sum(matrix.words.nbytes for matrix in matrices) // num_panels,
        )


NOTHING_AHEAD = Lookahead(np.empty(0, np.int64), 0, 0, 0, np.empty(0, np.int32), counter(), 0, 0, 0)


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
    spare_bytes = plan.panel_bytes * (runs.table[NUM_ROWS] - _BUSY_ROWS) // _BUSY_ROWS
    if spare_bytes <= 0:
        return ahead
    first_block = share_start(plan.num_blocks[0], thread.index, thread)
    num_blocks = share_start(plan.num_blocks[0], thread.index + 1, thread) - first_block
    if num_blocks == 0:
        return ahead
    turn = task - share_start(num_tasks, thread.index, thread)
    turn += plan.num_earlier_panels * num_runs // thread.num_threads
    num_turns = plan.num_panels * num_runs // thread.num_threads
    num_pieces = max(num_turns // num_blocks, (plan.block_bytes - 1) // spare_bytes + 1)
    index, piece = divmod(turn, num_pieces)
    if not 0 <= index < num_blocks:
        return ahead
    block = plan.cache_address + plan.blocks[first_block + index] * plan.block_bytes
    size = plan.block_bytes // num_pieces
    return Ahead(ahead.address, ahead.num_bytes, block + piece * size, size)
