"""Whatever is sent gets a result or a 4xx that names the field, and never reaches a worker."""

import codecs
import json
import re
from random import Random

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from tests.support.api import MODEL, choice_of, error_of
from tests.support.checkpoints import VOCAB_SIZE

PATHS = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/tokenize", "/detokenize"]
NUM_MUTATIONS = 100
USER = {"role": "user", "content": "Hi"}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


@pytest.mark.parametrize("path", PATHS)
def test_a_body_that_is_no_json_object_is_refused(scripted, path):
    for body in [
        b"",
        b"[]",
        b'{"model": ',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a\\ud800b"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"x": ' + b"[" * 100_000,
        b'{"x": ' + b"[" * 201 + b"]" * 201 + b"}",
        b'{"seed": ' + b"9" * 100_000 + b"}",
    ]:
        assert "the body" in error_of(scripted.http.post(path, content=body))["message"]


def test_a_large_body_is_refused_with_or_without_a_stated_length(scripted):
    for content in b" " * (2**23 + 1), iter([b" " * 2**20] * 9):
        error = error_of(scripted.http.post("/v1/completions", content=content), 413)
        assert str(2**23) in error["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("prompt", one) for one in ("", [], [""], [[]], [VOCAB_SIZE], [-3], [2**70], 7, None)],
        ("prompt", ["a"] * 1025),
        ("prompt", [1.5]),
        ("prompt", [True]),
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"word": 1}),
        ("logit_bias", dict.fromkeys(range(4097), "x")),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("stop", [""]),
        ("stop", ["a"] * 257),
        ("stop", "a" * 8193),
        ("temperature", -1),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("repetition_penalty", 1e300),
        ("max_tokens", "many"),
        ("max_tokens", 0),
        ("max_tokens", 2**70),
        ("seed", 2**65),
        ("priority", 2**63),
        ("n", 129),
        ("logprobs", 21),
        ("request_id", "a\r\nb: c"),
        ("suffix", "x"),
        ("best_of", 2),
        ("use_beam_search", True),
        ("bad_words", ["x"]),
        ("response_format", {"type": "json_schema"}),
        ("response_format", schema_format({"type": "integer", "minimum": 5, "maximum": 1})),
        ("response_format", schema_format({"$ref": "#"})),
        ("response_format", schema_format({"not": {"type": "string"}})),
        ("guided_json", "{"),
        ("guided_regex", "("),
        ("guided_grammar", "root ::= ("),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"structural_tag": "x"}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(scripted, field, value):
    body = {"prompt": "Hi", "stream": True, field: value}
    error = error_of(scripted.post("/v1/completions", body))
    assert error["param"].split(".")[0] == field
    assert error["message"].startswith(error["param"])
    assert not scripted.engine.requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [USER, {"role": "wizard"}]}, "messages.1.role"),
        ({"messages": [{"content": "x"}]}, "messages.0.role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.0.type",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools.0.function.name"),
        ({"tools": [{"function": {"name": "f"}}] * 1025}, "tools"),
        ({"messages": [USER] * 16385}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128}, "logprobs"),
        ({"min_tokens": 5, "max_completion_tokens": 4}, "min_tokens"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"documents": [{"text": "x"}]}, "documents"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
    ],
)
def test_a_bad_chat_field_is_named(scripted, fields, param):
    assert error_of(scripted.chat(**fields))["param"] == param


@pytest.mark.parametrize("num_words", [3000, 300_000])
def test_an_overlong_prompt_is_told_both_lengths(scripted, num_words):
    error = error_of(scripted.chat("sea " * num_words, stream=True))
    numbers = list(map(int, re.findall(r"-?\d+", error["message"])))
    assert error["code"] == "context_length_exceeded"
    assert 2048 in numbers
    assert max(numbers) > num_words
    assert min(numbers) >= 0


def test_an_unknown_model_route_or_token_is_refused(scripted):
    assert "absent" in error_of(scripted.chat(model="absent", stream=True), 404)["message"]
    error_of(scripted.http.get("/v1/nothing"), 404)
    error_of(scripted.http.get("/v1/completions"), 405)
    assert error_of(scripted.post("/detokenize", {"tokens": [VOCAB_SIZE]}))["param"] == "tokens"


def test_a_grammar_that_would_crash_its_compiler_harms_nobody(api):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(20_000)} | {"20000": {}}
    response = api.chat(response_format=schema_format({"$ref": "#/$defs/0", "$defs": chain}))
    assert "nested too deeply" in error_of(response)["message"]
    assert choice_of(api.complete(guided_choice=["after"]))["text"] == "after"


def test_nulls_neutral_values_unknown_fields_and_a_byte_order_mark_change_nothing(scripted):
    scripted.engine.say("Hi")
    scripted.post("/v1/completions", {"prompt": "Hi", "seed": 1})
    nulls = dict.fromkeys(["temperature", "stop", "n", "stream_options", "logit_bias", "suffix"])
    extras = {"best_of": 1, "use_beam_search": False, "top_k": -1, "new_field": 1}
    scripted.post("/v1/completions", {"prompt": "Hi", "seed": 1, "model": MODEL} | nulls | extras)
    scripted.http.post("/v1/completions", content=codecs.BOM_UTF8 + b'{"prompt":"Hi","seed":1}\r\n')
    plain, *others = (request.sampling for request in scripted.engine.requests)
    assert others == [plain, plain]


CALL = {"name": "f", "arguments": '{"a": "x"}'}
FUNCTION = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"type": "string"}}}}
SAMPLING = {"max_tokens": 3, "min_tokens": 1, "n": 1, "temperature": 1, "top_p": 0.9, "top_k": 5}
SAMPLING |= {"min_p": 0.1, "seed": 1, "stop": ["x"], "stop_token_ids": [9], "logit_bias": {"5": 1}}
SAMPLING |= {"repetition_penalty": 1.1, "frequency_penalty": 1, "truncate_prompt_tokens": 9}
SAMPLING |= {"stream": False, "priority": 1, "user": "u", "cache_salt": "s"}
GOOD_BODIES = {
    "/v1/completions": {
        "prompt": ["Hi", [5, 6]],
        "echo": True,
        "logprobs": 1,
        "prompt_logprobs": 2,
        "structured_outputs": {"json": {"type": "string"}, "whitespace_pattern": " ?"},
    },
    "/v1/chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "n"},
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            {"role": "tool", "tool_call_id": "c", "content": "7"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "auto",
        "logprobs": True,
        "continue_final_message": False,
        "chat_template_kwargs": {"bos_token": "x"},
        "response_format": schema_format({"type": "array", "items": {"enum": [1]}}),
    },
    "/v1/responses": {
        "input": [
            USER,
            {"type": "reasoning", "content": [{"text": "Hm"}]},
            {"type": "function_call", "call_id": "c"} | CALL,
            {"type": "function_call_output", "call_id": "c", "output": "7"},
        ],
        "tools": [{"type": "function"} | FUNCTION],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_object"}},
        "metadata": {"a": "b"},
        "top_logprobs": 1,
    },
}
ODD_VALUES = [
    None,
    True,
    0,
    1,
    -1,
    2**63,
    10**400,
    1e-320,
    1e308,
    "",
    "\0",
    "{{",
    '"\\ud800"',
    [],
    {},
]
ODD_VALUES += [[None], [[]], {"": None}, "[" * 5000, json.loads("[" * 190 + "]" * 190)]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


@pytest.mark.parametrize("path", GOOD_BODIES)
def test_a_good_body_with_odd_values_anywhere_gets_no_server_error(api, path):
    random, good = Random(5), json.dumps(SAMPLING | GOOD_BODIES[path])
    assert api.http.post(path, content=good).status_code == 200
    for _ in range(NUM_MUTATIONS):
        body = json.loads(good)
        for owner, key in random.sample(list(places_in(body)), random.randint(1, 2)):
            owner[key] = random.choice(ODD_VALUES)
        body["max_tokens"] = 3 if body["max_tokens"] is None else body["max_tokens"]
        response = api.post(path, body)
        assert response.status_code in (200, 400), (body, response.text)
        assert b'"server_error"' not in response.content, body


def test_the_docs_load_nothing_from_elsewhere(scripted):
    page = scripted.http.get("/docs").text
    assert "://" not in page
    for path in re.findall(r'(?:src|href)="(.+?)"', page):
        assert scripted.http.get(path).status_code == 200


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize("path", PATHS)
def test_schemathesis_finds_no_server_error(api, path, mode):
    operation = schemathesis.openapi.from_dict(api.http.get("/openapi.json").json())[path]["POST"]

    @seed(5)
    @settings(
        max_examples=15,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict):  # get past the first checks, and keep replies short
            case.body.pop("model", None)
            case.body.setdefault("max_tokens", 2)
        response = case.call(base_url=api.url, timeout=120)
        assert response.status_code < 500, response.text
        assert b'"server_error"' not in response.content

    check()
    assert choice_of(api.complete(max_tokens=1))
