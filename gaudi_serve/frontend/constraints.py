"""Writes one Lark grammar for all that a reply must obey: structured output and forced calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from gaudi_serve.frontend.conversation import Function
from gaudi_serve.frontend.formats import END_THINK, THINK, ReplyFormat, Thinking, ToolFormat
from gaudi_serve.frontend.params import StructuredOutputs

MAX_GRAMMAR_LENGTH = 2**20
MAX_GBNF_LENGTH = 2**16  # it is translated in Python

# Where any amount of white space is allowed, a model may write nothing else.
_TIGHT = {"whitespace_flexible": False}
_SPACED = _TIGHT | {"item_separator": ", ?", "key_separator": ": ?"}


def write_grammar(
    structure: StructuredOutputs | None, reply: ReplyFormat | None, added_tokens: Mapping[str, int]
) -> str:
    """Raises ValueError if the constraint cannot be read."""
    rules = {}
    answers = []
    if structure and not (reply and reply.must_call):
        rules["content"] = _structure(structure)
        answers.append("content")
    if reply and reply.functions:
        rules |= _call_rules(reply, added_tokens)
        answers.append("calls")
    rules["start"] = f"({' | '.join(answers)})"
    if reply and reply.thinking is not Thinking.NO:
        rules |= _thought_rules(added_tokens)
        opening = _literal(THINK, added_tokens)
        thought = "thought" if reply.thinking is Thinking.BEGUN else f"({opening} thought)?"
        rules["start"] = f"{thought} {rules['start']}"
    grammar = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    if len(grammar) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"it is longer than {MAX_GRAMMAR_LENGTH} characters")
    return grammar


def _structure(structure: StructuredOutputs) -> str:
    if structure.regex is not None:
        return f"/{regex_to_lark(structure.regex)}/" if structure.regex else '""'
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


def _call_rules(reply: ReplyFormat, added_tokens: Mapping[str, int]) -> dict[str, str]:
    if reply.is_named:
        return {"calls": _arguments(reply.functions[0])}
    form: ToolFormat = reply.tool_format

    def spell(text: str) -> str:
        pieces = re.split(f"({'|'.join(map(re.escape, form.markers))})", text)
        return " ".join(_literal(piece, added_tokens) for piece in pieces if piece)

    calls = (
        f"{spell(form.head.replace('NAME', one.name))} {_arguments(one)} {spell(form.tail)}"
        for one in reply.functions
    )
    more = f"({spell(form.separator)} call)*" if reply.is_parallel else ""
    return {
        "call": " | ".join(calls),
        "calls": f"{spell(form.opening)} call {more} {spell(form.closing)}",
    }


def _thought_rules(added_tokens: Mapping[str, int]) -> dict[str, str]:
    text = f"/(?s:.*)/ {_literal(END_THINK, added_tokens)}"
    name = "thought_text" if END_THINK in added_tokens else "thought_text[lazy]"
    return {name: text, "thought": r"thought_text /\n{1,2}/?"}


def _literal(text: str, added_tokens: Mapping[str, int]) -> str:
    return f"<[{added_tokens[text]}]>" if text in added_tokens else json.dumps(text)
