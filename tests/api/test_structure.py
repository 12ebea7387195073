"""Structured output, tool calls and `/v1/responses`, through OpenAI's SDK."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from gaudi_serve.messages import FinishReason
from tests.support.api import MODEL, choice_of, error_of, scripted_api
from tests.support.checkpoints import CHAT_TEMPLATE

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


SCHEMAS = [
    record(a=DIGIT, b={"type": "boolean"}),
    record(n={"type": "integer", "minimum": 0, "maximum": 90_000_000_000}),
    record(**{'naïve "key"': {"enum": ["東京", "a\nb", None, 1.5]}}),
    record(name={"type": "string", "maxLength": 5}, day={"type": "string", "format": "date"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    {"type": "array", "items": {"$ref": "#/$defs/d"}, "maxItems": 3, "$defs": {"d": DIGIT}},
    {"type": "array", "prefixItems": [DIGIT, {"const": "x"}], "items": False, "minItems": 2},
    {"type": "number", "exclusiveMinimum": -1, "maximum": 1},
    {"type": "object", "properties": {"maybe": DIGIT}},
]
ADD = {"name": "add", "parameters": record(a=DIGIT, b=DIGIT)}
PICK = {"name": "pick", "parameters": record(x={"$ref": "#/$defs/d"}) | {"$defs": {"d": DIGIT}}}
TOOLS = [{"type": "function", "function": one} for one in (ADD, PICK)]
ASK = {"model": MODEL, "messages": [{"role": "user", "content": "Add"}]}
TWO_CALLS = (
    'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "pick", "arguments": {"x": 3}}\n</tool_call>'
)


class Answer(BaseModel):
    colour: Literal["red", "green"]
    is_sure: bool


def test_200_sampled_replies_validate_or_end_with_length(api):
    def sample(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        response = api.chat(response_format=wanted, n=20, temperature=1, seed=1, max_tokens=48)
        return response.json()["choices"]

    with ThreadPoolExecutor(len(SCHEMAS)) as threads:
        results = list(threads.map(sample, SCHEMAS))
    for schema, choices in zip(SCHEMAS, results, strict=True):
        finished = [one for one in choices if one["finish_reason"] != "length"]
        assert len(choices) == 20
        assert finished, schema
        for choice in finished:
            jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{2}/[a-c]"}}, r"[0-9]{2}/[a-c]"),
        ({"structured_outputs": {"choice": ["a|b", "c.\n", "é/\\d"]}}, r"a\|b|c\.\n|é/\\d"),
        ({"structured_outputs": {"grammar": 'start: "x" ("y" | "z")'}}, "x[yz]"),
        ({"guided_grammar": 'root ::= "n" [0-9]'}, "n[0-9]"),
        ({"guided_json": json.dumps(DIGIT), "min_tokens": 5}, "[0-9]|-0"),
        ({"guided_choice": ["yes", "yes sir"], "ignore_eos": True}, "yes( sir)?"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 1}, r"\{"),
    ],
)
def test_each_kind_of_constraint_is_obeyed(api, fields, pattern):
    for choice in api.complete(n=8, temperature=2, seed=1, **fields).json()["choices"]:
        assert re.fullmatch(pattern, choice["text"])


def test_the_sdk_parses_a_reply_into_a_model(api):
    assert (
        api.client.chat.completions.parse(**ASK, response_format=Answer).choices[0].message.parsed
    )
    assert api.client.responses.parse(model=MODEL, input="Hi", text_format=Answer).output_parsed


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pick"}}])
def test_a_forced_call_fits_its_tool(api, choice):
    fields = {
        "tools": TOOLS,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "seed": 1,
        "n": 6,
    }
    whole = api.client.chat.completions.create(**ASK, **fields)
    with api.client.chat.completions.stream(**ASK, **fields) as stream:
        streamed = stream.get_final_completion()
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        (call,), (same,) = one.message.tool_calls, other.message.tool_calls
        assert (one.finish_reason, other.finish_reason) == ("tool_calls", "tool_calls")
        assert not one.message.content
        assert (call.function.name, call.function.arguments) == (
            same.function.name,
            same.function.arguments,
        )
        tool = ADD if choice == "required" and call.function.name == "add" else PICK
        jsonschema.validate(json.loads(call.function.arguments), tool["parameters"])


def test_parallel_calls_stream_their_names_once_and_their_arguments_in_pieces(scripted):
    scripted.engine.say(TWO_CALLS)
    chunks = list(scripted.client.chat.completions.create(**ASK, tools=TOOLS, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Sure.\n"
    assert chunks[-1].choices[0].finish_reason == "tool_calls"
    for index, name, arguments in (0, "add", '{"a": 1, "b": 2}'), (1, "pick", '{"x": 3}'):
        first, *rest = own = [delta for delta in deltas if delta.index == index]
        assert (bool(first.id), first.type, first.function.name) == (True, "function", name)
        assert not any(delta.id or delta.type or delta.function.name for delta in rest)
        assert "".join(delta.function.arguments for delta in own) == arguments


def test_tool_choice_none_leaves_calls_as_text(scripted):
    scripted.engine.say(TWO_CALLS)
    choice = choice_of(scripted.chat(tools=TOOLS, tool_choice="none"))
    assert choice["message"] == {"role": "assistant", "content": TWO_CALLS, "refusal": None}


@pytest.mark.parametrize("reason", [FinishReason.LENGTH, FinishReason.STOP])
def test_a_call_cut_short_ends_with_length(scripted, reason):
    scripted.engine.say(TWO_CALLS[:55], reason)
    assert choice_of(scripted.chat(tools=TOOLS))["finish_reason"] == "length"
    response = scripted.client.responses.create(model=MODEL, input="Hi", tools=flat(TOOLS))
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")


def flat(tools):
    return [{"type": "function"} | tool["function"] for tool in tools]


@pytest.fixture(scope="module")
def thinker(folder):
    with scripted_api(folder, chat_template=CHAT_TEMPLATE + "{# </think> #}") as api:
        api.engine.say(f"<think>\nHmm.</think>\n\n{TWO_CALLS}")
        yield api


def test_reasoning_is_split_from_content(thinker):
    message = choice_of(thinker.chat(tools=TOOLS))["message"]
    assert (message["reasoning"], message["content"]) == ("Hmm.", "Sure.\n")
    assert "reasoning" not in choice_of(thinker.chat(include_reasoning=False))["message"]


def test_responses_and_their_events_fit_the_sdks_types(thinker):
    body = {"input": "Hi", "tools": flat(TOOLS)}
    whole = Response.model_validate(thinker.post("/v1/responses", body).json())
    with thinker.client.responses.stream(model=MODEL, **body) as stream:
        streamed = stream.get_final_response()
    for response in whole, streamed:
        thought, message, add, pick = response.output
        assert (response.status, thought.content[0].text) == ("completed", "Hmm.")
        assert message.content[0].text == response.output_text == "Sure.\n"
        assert (add.name, pick.name, pick.arguments) == ("add", "pick", '{"x": 3}')

    lines = thinker.post("/v1/responses", body | {"stream": True}).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines[1::3]]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [f"event: {event.type}" for event in events] == lines[::3]
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert "".join(deltas) == 'Hmm.Sure.\n{"a": 1, "b": 2}{"x": 3}'


def test_a_response_is_the_same_request_as_its_chat(scripted):
    scripted.engine.say("Hi")
    call = {"name": "add", "arguments": '{"a": 3}'}
    scripted.chat(
        [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Add"},
            {"role": "assistant", "content": "Sure", "tool_calls": [{"id": "c", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "7"}]},
        ],
        tools=TOOLS,
        max_tokens=5,
        seed=1,
    )
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Add"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Sure"}]},
        {"type": "function_call", "call_id": "c"} | call,
        {"type": "function_call_output", "call_id": "c", "output": "7"},
    ]
    body = {"instructions": "Be brief", "input": items, "tools": flat(TOOLS), "seed": 1}
    scripted.post("/v1/responses", body | {"max_output_tokens": 5, "temperature": 0})
    chat, response = scripted.engine.requests
    assert (chat.token_ids, chat.sampling) == (response.token_ids, response.sampling)


def test_a_response_can_hold_logprobs(api):
    fields = {"text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMAS[0]}}}
    response = api.client.responses.create(model=MODEL, input="Hi", top_logprobs=2, **fields)
    (part,) = response.output[0].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == part.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "input.0"),
        ({"input": []}, "input"),
        ({"input": "sea " * 3000}, "input"),
    ],
)
def test_responses_refuse_what_needs_state_or_does_not_fit(scripted, fields, param):
    assert error_of(scripted.post("/v1/responses", {"input": "Hi"} | fields))["param"] == param
