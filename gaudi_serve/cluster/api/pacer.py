"""Decides when streams write, since a write costs far more than a token."""

import asyncio
import time

from gaudi_serve.config import ServerSettings
from gaudi_serve.kernels.registry import find_device

MAX_CHUNKS_PER_S = 8000  # of one ingress
THRIFTY_CHUNKS_PER_S = 400  # aimed at, as far as tokens may be held
_HOLD_BESIDE_MODEL_S = 0.05


class Pacer:
    """Wakes streams in rounds, and leaves a gap after each round in proportion to its size.

    So a few streams send each token at once, and many send several in a chunk.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._max_hold_s = _max_hold_s(settings)
        self._due: list[asyncio.Future[None]] = []
        self._next_round = 0.0

    def wake(self, waiter: asyncio.Future[None]) -> None:
        if not self._due:
            waiter.get_loop().call_later(max(0, self._next_round - time.monotonic()), self._round)
        self._due.append(waiter)

    def gap_s(self, num_streams: int) -> float:
        thrifty = min(num_streams / THRIFTY_CHUNKS_PER_S, self._max_hold_s)
        return max(thrifty, num_streams / MAX_CHUNKS_PER_S)

    def _round(self) -> None:
        due, self._due = self._due, []
        self._next_round = time.monotonic() + self.gap_s(len(due))
        for waiter in due:
            resolve(waiter)


def resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


def _max_hold_s(settings: ServerSettings) -> float:
    if settings.max_token_hold_s is not None:
        return settings.max_token_hold_s
    has_cards = find_device(settings.device)[1].ray_resource
    return 0 if has_cards else _HOLD_BESIDE_MODEL_S
