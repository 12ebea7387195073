"""Finds strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """The stop that is completed first wins, so the way the text is cut up changes nothing."""

    def __init__(self, stops: Iterable[str], include_stop: bool = False) -> None:
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._tail = ""  # the longest end of the text that a stop begins with

    def add(self, piece: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that can be released, and the stop that ended it, if one did."""
        text, num_old = self._tail + piece, len(self._tail)
        for end in range(num_old + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                stop = max((one for one in self._stops if text.endswith(one, 0, end)), key=len)
                self._tail = ""
                return text[num_old:end] if self._include_stop else text[: end - len(stop)], stop
        start = tail_start(text, self._stops)
        self._tail = text[start:]
        return piece if self._include_stop else text[:start], None

    def flush(self) -> str:
        return "" if self._include_stop else self._tail


def tail_start(text: str, sorted_strings: tuple[str, ...]) -> int:
    """Where the longest end of the text starts that could still grow into one of the strings."""
    for start in range(len(text)):
        tail = text[start:]
        nearest = bisect_left(sorted_strings, tail)
        if nearest < len(sorted_strings) and sorted_strings[nearest].startswith(tail):
            return start
    return len(text)
