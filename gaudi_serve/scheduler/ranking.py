"""A priority queue whose items can leave or change their rank."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any


class Ranking[Item]:
    """The lowest rank is first. Among equals, so is the one that got its rank first."""

    def __init__(self) -> None:
        self._entries: dict[Item, tuple[Any, int, Item]] = {}
        self._heap: list[tuple[Any, int, Item]] = []  # also holds entries that are out of date
        self._tickets = count()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, item: Item, rank: Any) -> None:
        self.discard(item)
        self._entries[item] = entry = (rank, next(self._tickets), item)
        heappush(self._heap, entry)

    def discard(self, item: Item) -> None:
        self._entries.pop(item, None)
        if len(self._heap) > 2 * len(self._entries):
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def first(self) -> Item:
        while self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heappop(self._heap)
        return self._heap[0][2]
