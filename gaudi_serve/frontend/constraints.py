"""Writes one Lark grammar for all that a reply must obey: structured output and forced calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from gaudi_serve.frontend.conversation import Function
from gaudi_serve.frontend.formats import END_THINK, THINK, ReplyFormat, Thinking
from gaudi_serve.frontend.params import StructuredOutputs

MAX_GRAMMAR_LENGTH = 2**20
MAX_GBNF_LENGTH = 2**16  # it is translated in Python

_ANY_TEXT = "/(?s:.*)/"
_NO_OBJECT = r"/[^{\s](?s:.*)/"
_ASCII_CLASSES = "dws"  # what \d, \w and \s mean in JSON Schema, and to most users
# Where any amount of white space is allowed, a model may write nothing else.
_TIGHT = {"whitespace_flexible": False}
_SPACED = _TIGHT | {"item_separator": ", ?", "key_separator": ": ?"}


def write_grammar(
    structure: StructuredOutputs | None, reply: ReplyFormat, added_tokens: Mapping[str, int]
) -> str:
    """Raises ValueError if the constraint cannot be read."""
    rules: dict[str, str] = {}
    if reply.functions:
        follows_text = not (structure or reply.must_call)
        rules |= _call_rules(reply, added_tokens, follows_text)
    if not reply.must_call:
        free_text = _NO_OBJECT if reply.tool_format.may_omit_marker else _ANY_TEXT
        rules["content"] = _structure(structure) if structure else free_text
    answer = " | ".join(name for name in ("content", "calls") if name in rules)
    thought = ""
    if reply.thinking is not Thinking.NO:
        rules |= _text_up_to(END_THINK, "thought", added_tokens)
        thought = r"thought /\n{1,2}/?"
        if reply.thinking is Thinking.POSSIBLE:
            thought = f"({_literal(THINK, added_tokens)} {thought})?"
    rules["start"] = f"{thought} ({answer})"
    grammar = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"it is longer than {MAX_GRAMMAR_LENGTH} characters")
    return grammar


def _structure(structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        return f"/{regex_to_lark(structure.regex, _ASCII_CLASSES)}/" if structure.regex else '""'
    if structure.choice is not None:
        # As one regular expression, their number is not limited by the parser's width.
        return f"/{regex_to_lark('(?:' + '|'.join(map(_escape, structure.choice)) + ')', '')}/"
    if structure.grammar is not None:
        return f"%lark {{\n{_as_lark(structure.grammar)}\n}}"
    schema = {"type": "object"} if structure.json_object else structure.json_schema
    spacing: Mapping[str, Any] = _TIGHT if structure.disable_any_whitespace else _SPACED
    if structure.whitespace_pattern:
        spacing = {"whitespace_pattern": structure.whitespace_pattern}
    return _json(json.loads(schema) if isinstance(schema, str) else schema, spacing)


def _escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)


def _as_lark(grammar: str) -> str:
    if "::=" in grammar and len(grammar) > MAX_GBNF_LENGTH:
        raise ValueError(f"GBNF is limited to {MAX_GBNF_LENGTH} characters")
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the translator raises no narrower type
        raise ValueError(f"it is neither Lark nor GBNF: {error}") from None


def _json(schema: Any, spacing: Mapping[str, Any]) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return f"%json {json.dumps(schema | {'x-guidance': spacing})}"


def _arguments(function: Function) -> str:
    schema: dict[str, Any] = {"type": "object"}
    # A function takes no argument that it does not list, unless its schema says so.
    if function.parameters.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
        schema["additionalProperties"] = False
    return _json(schema | function.parameters, _SPACED)


def _call_rules(
    reply: ReplyFormat, added_tokens: Mapping[str, int], follows_text: bool
) -> dict[str, str]:
    if reply.is_named:
        return {"calls": _arguments(reply.functions[0])}
    form = reply.tool_format

    def spell(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, form.markers))})", text)
        return " ".join(_literal(piece, added_tokens) for piece in pieces if piece)

    def call(function: Function) -> str:
        is_enforced = function.strict or reply.must_call
        arguments = _arguments(function) if is_enforced else _json({"type": "object"}, _SPACED)
        return f"{spell(form.head.replace('NAME', function.name))} {arguments} {spell(form.tail)}"

    rules = {"call": " | ".join(map(call, reply.functions))}
    opening = spell(form.opening)
    if follows_text and not form.may_omit_marker:
        rules |= _text_up_to(form.markers[0], "preface", added_tokens)
        opening = f"preface {spell(form.opening.removeprefix(form.markers[0]))}"
    more = f"({spell(form.separator)} call)*" if reply.is_parallel else ""
    return rules | {"calls": f"{opening} call {more} {spell(form.closing)}"}


def _text_up_to(marker: str, name: str, added_tokens: Mapping[str, int]) -> dict[str, str]:
    """A marker that is a token of its own matches no text. Any other must end the text at once."""
    head = name if marker in added_tokens else f"{name}[lazy]"
    return {head: f"{_ANY_TEXT} {_literal(marker, added_tokens)}"}


def _literal(text: str, added_tokens: Mapping[str, int]) -> str:
    return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text)
