"""The KV blocks of one worker: who holds them, and which prefixes they store."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A released block stays in the prefix index until its space is needed.

    A worker runs its plans in order, so the very next plan may reuse a released block.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_holders = [0] * num_blocks
        # A stack, so that the blocks in use stay few and close together.
        self._empty = list(reversed(range(num_blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # indexed; longest unused first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_used(self) -> int:
        return self.num_blocks - self.num_free

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest indexed prefix."""
        block_ids = []
        for block_id in map(self._block_by_hash.get, hashes):
            if block_id is None:
                break
            block_ids.append(block_id)
        return block_ids

    def count_idle(self, block_ids: Iterable[int]) -> int:
        return sum(map(self._idle.__contains__, block_ids))

    def share(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            self._num_holders[block_id] += 1
            self._idle.pop(block_id, None)

    def allocate(self) -> int:
        if not self._empty:
            self.unindex([next(iter(self._idle))])
        block_id = self._empty.pop()
        self._num_holders[block_id] = 1
        return block_id

    def release(self, block_ids: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, but not without its head.
        for block_id in reversed(block_ids):
            self._num_holders[block_id] -= 1
            if self._num_holders[block_id]:
                continue
            if block_id in self._hash_by_block:
                self._idle[block_id] = None
            else:
                self._empty.append(block_id)

    def index(self, block_id: int, block_hash: bytes) -> None:
        """Let later requests share a block that is held, unless its twin is indexed."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block_id
            self._hash_by_block[block_id] = block_hash

    def unindex(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            if block_id in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block_id)]
            if block_id in self._idle:
                del self._idle[block_id]
                self._empty.append(block_id)
