"""Refusals, failures, hang-ups, slow readers and API keys."""

import asyncio
import gc
import itertools
import logging
import threading
import weakref

import openai
import pytest

from gaudi_serve.cluster.api import exchange
from gaudi_serve.frontend.vocabulary import Vocabulary
from gaudi_serve.messages import Failed, Fault, FinishReason, Logprobs, Queued, Started, Token
from tests.support.api import MODEL, choice_of, error_of, events_of, scripted_api, tokens
from tests.support.server import wait_for


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fault", "status"), [(Fault.OVERLOADED, 429), (Fault.UNAVAILABLE, 503)])
def test_a_refusal_comes_before_any_stream(scripted, fault, status, stream):
    scripted.engine.script = lambda r: [Queued(r.id), Failed(r.id, fault, "no", retry_after_s=7)]
    response = scripted.chat(stream=stream)
    assert error_of(response, status)["code"] == fault
    assert response.headers["retry-after"] == "7"


def test_one_refused_choice_refuses_the_request_and_ends_the_others(scripted):
    def script(request):
        if request.id.endswith("-0"):
            return [Queued(request.id), *tokens(request, [50] * 9)]
        return [Failed(request.id, Fault.OVERLOADED, "full")]

    scripted.engine.script = script
    error_of(scripted.complete(n=2, stream=True), 429)
    wait_for(lambda: scripted.engine.aborts == [(scripted.engine.requests[0].id, "abort")])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, for completions
def test_a_stream_that_cannot_finish_ends_with_an_error(scripted):
    failure = Fault.INTERNAL, "it broke"
    scripted.engine.script = lambda r: [*tokens(r, [50] * 30), Failed(r.id, *failure)]
    *chunks, last = events_of(scripted.chat(stream=True))
    assert last["error"]["message"] == "it broke"
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    with pytest.raises(openai.APIError, match="it broke"):
        list(scripted.client.completions.create(model=MODEL, prompt="Hi", stream=True))
    with pytest.raises(openai.APIError, match="it broke"):
        list(scripted.client.responses.create(model=MODEL, input="Hi", stream=True))
    assert scripted.chat().headers["x-should-retry"] == "false"


def test_repeated_positions_are_dropped_and_the_request_can_start_again(scripted):
    token_ids, states = scripted.encode("one, two, three"), []

    def script(request):
        events = tokens(request, token_ids, FinishReason.LENGTH)
        yield from [Queued(request.id), Started(request.id, 0), *events[:3]]
        states.append(scripted.engine.listeners[request.id].request)
        yield from [Queued(request.id), Started(request.id, 2), *events[1:]]

    scripted.engine.script = script
    response = scripted.complete([60, 61])
    assert choice_of(response)["text"] == "one, two, three"
    assert response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    (state,) = states
    assert (state.token_ids, state.was_queued) == ([60, 61, *token_ids[:3]], True)
    assert state.sampling == scripted.engine.requests[0].sampling


def test_a_missing_position_is_an_error(scripted):
    scripted.engine.script = lambda r: tokens(r, [50] * 3, FinishReason.LENGTH)[::2]
    assert "lost" in error_of(scripted.complete(), 500)["message"]


def test_a_stop_string_ends_the_request_in_the_engine(scripted):
    scripted.engine.say("one, two, three")
    assert choice_of(scripted.complete(stop="two"))["text"] == "one, "
    assert [reason for _, reason in scripted.engine.aborts] == [FinishReason.STOP]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_tokens", [0, 1])
def test_hanging_up_aborts(scripted, stream, num_tokens):
    scripted.engine.script = lambda r: [Queued(r.id), *tokens(r, [50] * num_tokens)]
    with scripted.connect("/v1/completions", {"prompt": "Hi", "stream": stream}) as connection:
        wait_for(lambda: scripted.engine.listeners)
        if stream and num_tokens:  # and the first token is not held until there is a second
            assert connection.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: not scripted.engine.listeners)


def test_cancelling_the_handler_aborts_as_serves_proxy_does(scripted):
    async def run():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": b'{"prompt": "Hi"}'})
        scope = {"type": "http", "method": "POST", "headers": [], "query_string": b""}
        scope |= {"path": "/prefix/v1/completions", "root_path": "/prefix"}
        await scripted.app(scope, messages.get, messages.put)

    handler = asyncio.run_coroutine_threadsafe(run(), scripted.loop)
    wait_for(lambda: scripted.engine.listeners)
    handler.cancel()
    wait_for(lambda: not scripted.engine.listeners)


def test_a_client_that_does_not_read_stalls_nobody_and_is_dropped(scripted, monkeypatch):
    monkeypatch.setattr(exchange, "READ_TIMEOUT_S", 0.2)
    scores = Logprobs(-1.0, list(range(50, 70)), [-1.0] * 20)
    scripted.engine.script = lambda r: (
        Token(r.id, r.num_prompt_tokens + i, 50, scores) for i in itertools.count()
    )
    body = {"messages": [{"role": "user"}], "stream": True, "n": 16}
    with scripted.connect("/v1/chat/completions", body | {"logprobs": True, "top_logprobs": 20}):
        wait_for(lambda: len(scripted.engine.requests) == 16)
        scripted.engine.say("Hi")
        assert choice_of(scripted.complete())["text"] == "Hi"
        wait_for(lambda: len(scripted.engine.aborts) == 16)


def test_tokens_that_pile_up_are_joined(scripted):
    scripted.engine.script = lambda r: tokens(r, [50])
    with scripted.connect("/v1/completions", {"prompt": [60], "stream": True}) as connection:
        received = connection.recv(4096)
        (request,) = scripted.engine.requests
        rest = tokens(request, [50] * 100, FinishReason.LENGTH)[1:]
        receive = scripted.engine.listeners[request.id].receive
        scripted.loop.call_soon_threadsafe(lambda: list(map(receive, rest)))
        while b"[DONE]" not in received:
            received += connection.recv(4096)
    assert received.count(b'"text":') == 2


def test_tokenizing_a_long_prompt_stalls_nobody(scripted, monkeypatch):
    encode, began, may_end = Vocabulary.encode, threading.Event(), threading.Event()

    def slow_encode(self, text, add_special_tokens):
        if len(text) > 1000:
            began.set()
            may_end.wait(120)
        return encode(self, text, add_special_tokens)

    monkeypatch.setattr(Vocabulary, "encode", slow_encode)
    scripted.engine.say("Hi")
    with scripted.connect("/tokenize", {"prompt": "long " * 5000}) as connection:
        assert began.wait(120)
        assert scripted.http.post("/v1/completions", json={"prompt": "a"}, timeout=60).is_success
        may_end.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("stream", [False, True])
def test_a_finished_request_is_freed_without_the_garbage_collector(scripted, stream):
    scripted.engine.say("Hi")
    gc.disable()
    try:
        scripted.chat(stream=stream)
        generation = weakref.ref(scripted.engine.listeners.popitem()[1])
        wait_for(lambda: generation() is None, timeout_s=20)
    finally:
        gc.enable()


def test_readiness_follows_the_engine_and_liveness_does_not(scripted, monkeypatch):
    assert scripted.http.get("/health").status_code == 200
    monkeypatch.setattr(scripted.engine, "is_ready", False)
    for path in "/health", "/status", "/metrics", "/trace":
        error_of(scripted.http.get(path), 503)
    assert scripted.http.get("/live").status_code == 200


@pytest.fixture(scope="module")
def keyed(folder):
    with scripted_api(folder, ["sk-one", "sk-two"], allowed_origins=["http://app.test"]) as api:
        api.engine.say("Hi")
        yield api


def test_every_route_with_data_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    for header in "", "Bearer", "Bearer sk-on", "Bearer sk-one1", "Basic sk-one", b"Bearer \xff":
        open_paths = {
            path
            for path, methods in paths.items()
            for method in methods
            if keyed.http.request(method, path, headers={"authorization": header}).status_code
            != 401
        }
        assert open_paths == {"/health", "/live", "/metrics"}


def test_keys_divide_accounts_and_caches_and_stay_out_of_logs(keyed, caplog):
    caplog.set_level(logging.INFO, "gaudi_serve")
    ids = []
    for key, fields in [
        ("sk-one", {}),
        ("sk-one", {"user": "ann"}),
        ("sk-one", {"cache_salt": "x"}),
        ("sk-two", {}),
        ("sk-two", {"model": "secret words"}),
        ("sk-wrong", {}),
    ]:
        body, headers = {"prompt": "secret words"} | fields, {"authorization": f"bearer {key}"}
        ids.append(keyed.http.post("/v1/completions", json=body, headers=headers))
    plain, user, salted, other = keyed.engine.requests
    assert plain.account == user.account == salted.account != other.account
    assert plain.cache_salt == user.cache_salt
    assert len({plain.cache_salt, salted.cache_salt, other.cache_salt}) == 3
    assert user.user == "ann"

    wait_for(lambda: len(caplog.records) == len(ids))
    assert {r.request_id for r in caplog.records} == {r.headers["x-request-id"] for r in ids}
    assert "secret" not in caplog.text
    assert "sk-" not in caplog.text + repr(keyed.engine.requests)


def test_browsers_are_let_in_only_from_the_allowed_origins(keyed, scripted):
    def allowed(api, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = api.http.options("/v1/completions", headers=headers)
        return response.headers.get("access-control-allow-origin") == origin

    assert allowed(keyed, "http://app.test")
    assert not allowed(keyed, "http://other.test")
    assert not allowed(scripted, "http://app.test")
