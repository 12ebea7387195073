"""Splits a chat reply into reasoning, content and tool calls, as its text arrives.

The parser reads like one for a whole text: it is a generator, and each `yield` waits for more.
What it finds does not depend on how the text was cut up.
"""

import json
import re
import secrets
from collections.abc import Generator, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from gaudi_serve.frontend.formats import END_THINK, THINK, ReplyFormat, Thinking
from gaudi_serve.frontend.stops import tail_start

type Reading[Result] = Generator[None, None, Result]

_MAX_HEAD_LENGTH = 256
_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_NAME_FIRST_HEAD = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)")


class Kind(Enum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()  # its text is the function's name
    ARGUMENTS = auto()  # of the last call


class Part(NamedTuple):
    kind: Kind
    text: str


class _JsonDepth:
    """Follows the nesting of a JSON text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self.is_closed = self._in_string = self._is_escaped = False

    def read(self, text: str) -> int:
        """Read until the outermost value closes, and return how many characters that took."""
        for count, letter in enumerate(text, 1):
            if self._is_escaped:
                self._is_escaped = False
            elif self._in_string:
                self._is_escaped, self._in_string = letter == "\\", letter != '"'
            elif letter == '"':
                self._in_string = True
            elif letter in "{[":
                self._depth += 1
            elif letter in "}]":
                self._depth -= 1
                if not self._depth:
                    self.is_closed = True
                    return count
        return len(text)


class ReplyParser:
    def __init__(self, reply: ReplyFormat | None) -> None:
        self.num_calls = 0
        self.has_reasoned = False
        self.is_in_call = False  # its arguments are unfinished
        self._reply = reply or ReplyFormat()
        self._names = {function.name for function in self._reply.functions}
        self._text = ""  # not yet read
        self._has_ended = False
        self._parts: list[Part] = []
        self._reading = self._read_reply()

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._text += text
        self._has_ended = is_last
        next(self._reading, None)
        if is_last:
            self._reading.close()
        parts, self._parts = self._parts, []
        return parts

    def _read_reply(self) -> Reading[None]:
        reply = self._reply
        if reply.thinking is Thinking.BEGUN or (
            reply.thinking is Thinking.POSSIBLE and (yield from self._comes_next(THINK))
        ):
            self.has_reasoned = True
            if reply.thinking is Thinking.POSSIBLE:
                self._text = self._text.partition(THINK)[2]
            yield from self._skip("")
            yield from self._emit_until(END_THINK, Kind.REASONING)
            yield from self._skip("")
        if reply.is_named:
            self._start_call(reply.functions[0].name)
            yield from self._emit_arguments(Kind.ARGUMENTS)
        elif reply.functions:
            marker = reply.tool_format.markers[0]
            if reply.tool_format.may_omit_marker and (yield from self._comes_next("{")):
                yield from self._read_calls("")
            while (yield from self._emit_until(marker, Kind.CONTENT)):
                yield from self._read_calls(marker)
        else:
            while True:
                self._emit_first(len(self._text), Kind.CONTENT)
                yield

    def _read_calls(self, marker: str) -> Reading[None]:
        """Read a run of calls. If the first is none, its marker was content after all."""
        opening = marker + (yield from self._skip("["))
        if not (yield from self._read_call()):
            self._emit(Kind.CONTENT, opening)
            return
        while True:
            yield from self._skip(",;]")
            for closing in self._reply.tool_format.markers[1:]:
                if (yield from self._comes_next(closing)):
                    self._text = self._text.removeprefix(closing)
                    yield from self._skip("")
            if not ((yield from self._comes_next("{")) and (yield from self._read_call())):
                return

    def _read_call(self) -> Reading[bool]:
        """Read one call, or nothing. Arguments that follow the name are passed on as they come."""
        is_object = yield from self._comes_next("{")
        pattern = _HEAD if is_object else _NAME_FIRST_HEAD
        while not (head := pattern.match(self._text, 0, _MAX_HEAD_LENGTH)):
            if self._has_ended or len(self._text) >= _MAX_HEAD_LENGTH:
                return is_object and (yield from self._read_whole_call())
            yield
        if head[1] not in self._names:
            return False
        self._text = self._text[head.end() :]
        is_kept = self._start_call(head[1])
        yield from self._emit_arguments(Kind.ARGUMENTS if is_kept else None)
        if is_object:
            yield from self._emit_value(_JsonDepth(1), None)
        return True

    def _read_whole_call(self) -> Reading[bool]:
        """Read a call whose keys come in another order, or that has no arguments."""
        nesting = _JsonDepth()
        length = nesting.read(self._text)
        while not (nesting.is_closed or self._has_ended):
            yield
            length += nesting.read(self._text[length:])
        try:
            call = json.loads(self._text[:length])
        except (ValueError, RecursionError):
            return False
        arguments = call.get("arguments", call.get("parameters", {}))
        if not isinstance(call.get("name"), str) or call["name"] not in self._names:
            return False
        self._text = self._text[length:]
        if self._start_call(call["name"]):
            # Escaped, since JSON can spell half a surrogate pair, and UTF-8 cannot.
            self._emit(Kind.ARGUMENTS, json.dumps(arguments))
        return True

    def _start_call(self, name: str) -> bool:
        """Report a call, unless it is one more than the request allows."""
        if self.num_calls and not self._reply.is_parallel:
            return False
        self.num_calls += 1
        self._emit(Kind.CALL, name)
        return True

    def _comes_next(self, expected: str) -> Reading[bool]:
        """Whether this follows, after any white space. Reads nothing."""
        while True:
            ahead = self._text.lstrip()
            if self._has_ended or len(ahead) >= len(expected) or not expected.startswith(ahead):
                return ahead.startswith(expected)
            yield

    def _skip(self, letters: str) -> Reading[str]:
        """Read and return any run of white space and these letters."""
        while not (rest := self._text.lstrip(f" \t\r\n{letters}")) and not self._has_ended:
            yield
        skipped, self._text = self._text[: len(self._text) - len(rest)], rest
        return skipped

    def _emit_until(self, marker: str, kind: Kind) -> Reading[bool]:
        """Emit what precedes the marker, read the marker, and say whether there was one."""
        while marker not in self._text and not self._has_ended:
            near_end = max(0, len(self._text) - len(marker))
            self._emit_first(near_end + tail_start(self._text[near_end:], (marker,)), kind)
            yield
        before, found, self._text = self._text.partition(marker)
        self._emit(kind, before)
        return bool(found)

    def _emit_arguments(self, kind: Kind | None) -> Reading[None]:
        nesting = _JsonDepth()
        yield from self._emit_value(nesting, kind)
        self.is_in_call = kind is not None and not nesting.is_closed

    def _emit_value(self, nesting: _JsonDepth, kind: Kind | None) -> Reading[None]:
        while True:
            self._emit_first(nesting.read(self._text), kind)
            if nesting.is_closed or self._has_ended:
                return
            yield

    def _emit_first(self, length: int, kind: Kind | None) -> None:
        if kind:
            self._emit(kind, self._text[:length])
        self._text = self._text[length:]

    def _emit(self, kind: Kind, text: str) -> None:
        # Where a call is forced, what looks like content is a call that was cut short.
        if text and not (kind is Kind.CONTENT and self._reply.must_call):
            self._parts.append(Part(kind, text))


def new_call(name: str) -> dict[str, Any]:
    function = {"name": name, "arguments": ""}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def joined(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if part.kind is kind)


def tool_calls_of(parts: Iterable[Part]) -> list[dict[str, Any]]:
    """The calls of a whole reply, as a message holds them."""
    calls = []
    for kind, text in parts:
        if kind is Kind.CALL:
            calls.append(new_call(text))
        elif kind is Kind.ARGUMENTS:
            calls[-1]["function"]["arguments"] += text
    return calls
