"""`gaudi-serve batch` and `gaudi-serve chat`."""

import codecs
import json

import pytest
from typer.testing import CliRunner

from gaudi_serve.cli import app
from gaudi_serve.cluster.api.batch import Output
from gaudi_serve.errors import InvalidRequestError, StartupError
from tests.support.api import MODEL, TINY_ENGINE, choice_of, scripted_api

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_ENGINE.items()]
SHORT = {"model": MODEL, "max_tokens": 4, "temperature": 0}


def run(*arguments, typed=None):
    return CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False).stdout


def line(custom_id, url="/v1/completions", **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": SHORT | body}
    return json.dumps(request).encode()


@pytest.fixture
def batch(folder, tmp_path):
    def batch(content, *flags):
        (tmp_path / "in.jsonl").write_bytes(content)
        files = "-i", tmp_path / "in.jsonl", "-o", batch.output
        run("batch", folder, *files, "--served-model-name", MODEL, *FLAGS, *flags)
        return list(map(json.loads, batch.output.read_bytes().splitlines()))

    batch.output = tmp_path / "out.jsonl"
    return batch


def test_a_batch_answers_as_the_server_does_and_a_bad_line_fails_alone(batch, api):
    lines = [
        line("text", prompt="Hello"),
        b'{"custom_id": "cut',
        line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "Hello"}]),
        line("response", "/v1/responses", input="Hello"),
        line("text", prompt="Again"),
        line("url", "/v1/embeddings"),
        line("model", prompt="Hello", model="other"),
        line("stream", prompt="Hello", stream=True),
        b"\xff",
    ]
    answers = sorted(batch(b"\n".join(lines)), key=lambda answer: answer["id"])
    statuses = [answer["response"]["status_code"] for answer in answers]
    assert statuses == [200, 400, 200, 200, 400, 400, 404, 400, 400]
    assert [answer["error"] is None for answer in answers] == [one == 200 for one in statuses]
    assert [answer["custom_id"] for answer in answers[:3]] == ["text", None, "chat"]
    for answer, response in (0, api.complete("Hello", **SHORT)), (2, api.chat("Hello", **SHORT)):
        assert answers[answer]["response"]["body"]["choices"] == [choice_of(response)]


def test_a_batch_resumes_without_losing_or_repeating_a_line(batch, monkeypatch):
    lines = [b"bad", *(line(str(i), prompt=f"Hello {i}") for i in range(80))]
    write = Output.write

    def interrupted_write(self, *arguments):
        if len(self.done) == 30:
            raise KeyboardInterrupt
        write(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", interrupted_write)
        first = batch(b"\n".join(lines))
    batch.output.write_bytes(batch.output.read_bytes()[:-40])  # as a kill may leave it

    as_saved_on_windows = codecs.BOM_UTF8 + b"\r\n\r\n".join(lines) + b"\r\n"
    answers = batch(as_saved_on_windows)
    assert (len(first), answers[:29]) == (30, first[:29])
    assert sorted(int(answer["custom_id"]) for answer in answers[1:]) == list(range(80))
    assert batch(as_saved_on_windows) == answers


def test_a_batch_refuses_output_that_is_not_its_own(batch):
    request = line("a", prompt="Hello")
    batch(request)
    own = batch.output.read_bytes()
    for content, output, flags in [
        (line("a", prompt="Other"), own, []),
        (request, own, ["--dtype=bfloat16"]),
        (request, b"my notes", []),
    ]:
        batch.output.write_bytes(output)
        with pytest.raises(StartupError, match="not made from this input"):
            batch(content, *flags)
        assert batch.output.read_bytes() == output
    with pytest.raises(StartupError, match="UTF-16"):
        batch(request.decode().encode("utf-16"))


def test_chat_with_a_model_equals_chat_with_its_server(folder, api):
    options, typed = ["--temperature=0", "--max-tokens=6", "--system-prompt=Hi"], "A\n/clear\nA\n"
    local = run("chat", folder, *FLAGS, *options, typed=typed)
    assert local == run("chat", "--url", f"{api.url}/v1", *options, typed=typed)
    assert local.strip()
    assert local[: len(local) // 2] * 2 == local


def test_chat_sends_its_key_and_history_and_keeps_the_terminal_safe(folder):
    with scripted_api(folder, ["sk-one"]) as api:
        api.engine.say("Hi\x1b[2J")
        assert run("chat", "--url", api.url, "--api-key=sk-one", typed="A\n\nB\n") == "Hi[2J\n" * 2
        second = api.checkpoint.tokenizer.decode(api.engine.requests[1].token_ids)
        assert "A<|im_end|>\n<|im_start|>assistant\nHi" in second
        with pytest.raises(InvalidRequestError, match="401: send a valid API key"):
            run("chat", "--url", api.url, typed="A\n")
