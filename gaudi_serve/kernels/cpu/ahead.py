"""Memory that a product prefetches while it computes, and its division among the tiles."""

from typing import NamedTuple

from gaudi_serve.kernels.cpu.native.compiler import inline
from gaudi_serve.kernels.cpu.native.pointers import prefetch
from gaudi_serve.kernels.cpu.native.target import CACHE_LINE_BYTES


class Detour(NamedTuple):
    """Memory from `start` on, which continues `gap` bytes further once it reaches `edge`."""

    start: int
    edge: int
    gap: int


class Ahead(NamedTuple):
    """What is needed next, and what is needed later, if there is time."""

    address: int
    num_bytes: int
    later: Detour
    num_later_bytes: int


class Paced(NamedTuple):
    """The same for a loop. A pace is the bytes from one of its steps to the next."""

    address: int
    pace: int
    later: Detour
    later_pace: int


@inline
def soon(address: int, num_bytes: int) -> Ahead:
    return Ahead(address, num_bytes, Detour(address, address, 0), 0)


@inline
def part_of(ahead: Ahead, index: int, num_parts: int) -> Ahead:
    if num_parts == 1:
        return ahead
    size, later_size = ahead.num_bytes // num_parts, ahead.num_later_bytes // num_parts
    later = _skip(ahead.later, index * later_size)
    return Ahead(ahead.address + index * size, size, later, later_size)


@inline
def beyond(ahead: Ahead, num_lines: int) -> Ahead:
    """All but the first lines of either kind."""
    size = num_lines * CACHE_LINE_BYTES
    left, later_left = max(ahead.num_bytes - size, 0), max(ahead.num_later_bytes - size, 0)
    return Ahead(ahead.address + size, left, _skip(ahead.later, size), later_left)


@inline
def spread(ahead: Ahead, num_steps: int, max_lines: int) -> Paced:
    """A step takes up to `max_lines` of what is next, and one of what is later."""
    pace = min((ahead.num_bytes + num_steps - 1) // num_steps, max_lines * CACHE_LINE_BYTES)
    later_pace = 0
    if ahead.num_later_bytes:
        later_pace = min((ahead.num_later_bytes + num_steps - 1) // num_steps, CACHE_LINE_BYTES)
    return Paced(ahead.address, pace, ahead.later, later_pace)


@inline
def from_step(paced: Paced, step: int) -> Paced:
    later = _skip(paced.later, step * paced.later_pace)
    return Paced(paced.address + step * paced.pace, paced.pace, later, paced.later_pace)


@inline
def prefetch_next(paced: Paced, step: int, num_lines: int) -> None:
    line_pace = (paced.pace + num_lines - 1) // num_lines
    for line in range(num_lines):
        prefetch(paced.address + step * paced.pace + line * line_pace)


@inline
def prefetch_later(paced: Paced, step: int) -> None:
    place = paced.later.start + step * paced.later_pace
    prefetch(place + (paced.later.gap if place >= paced.later.edge else 0))


@inline
def _skip(later: Detour, num_bytes: int) -> Detour:
    return Detour(later.start + num_bytes, later.edge, later.gap)
