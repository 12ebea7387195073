"""`gaudi-serve bench` against small servers that behave, and misbehave, on purpose."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from gaudi_serve.bench.workloads import WORKLOADS
from gaudi_serve.cli import app
from gaudi_serve.errors import StartupError

TEXT = {"choices": [{"text": "x"}]}


def usage(num_tokens):
    return {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": num_tokens}}


def events(*chunks, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "listed"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body, time.monotonic()))
        self.reply(*self.server.answer(body))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        server.answer = lambda body: (200, events(TEXT, TEXT, usage(body["max_tokens"])))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def bench(url, flags):
    result = CliRunner().invoke(
        app, ["bench", url, "--json", *flags.split()], catch_exceptions=False
    )
    [report] = json.loads(result.stdout)
    assert result.exit_code == bool(report["failures"])
    return report


def test_counts_the_tokens_of_the_usage_and_not_the_chunks(server):
    report = bench(server.url + "/v1/", "--prompt-tokens 9 --output-tokens 5 --clients 2")
    assert (report["requests"], report["output_tokens"], report["failures"]) == (8, 40, {})
    assert report["tokens_per_second"] == pytest.approx(40 / report["seconds"])
    assert list(report["first_token_ms"]) == list(report["inter_token_ms"]) == ["p50", "p90", "p99"]
    assert {body["model"] for _, body, _ in server.seen} == {"listed"}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, "{}"), "HTTP 429"),
        ((200, events(TEXT, usage(5), end="")), "cut before [DONE]"),
        ((200, events(TEXT, {"error": {"message": "lost"}}, usage(5))), "error event"),
        ((200, events({"choices": [{"finish_reason": "abort"}]}, usage(5))), "abort"),
        ((200, events(TEXT)), "no output tokens"),
        ((200, "data: <html>\n\n"), "DecodeError"),
    ],
)
def test_a_failed_request_is_never_speed(server, answer, cause):
    server.answer = lambda _: answer
    report = bench(server.url, "--workload single")
    [(reported, count)] = report["failures"].items()
    assert cause in reported
    assert (count, report["tokens_per_second"], report["first_token_ms"]) == (3, 0, {})


def test_a_server_that_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        report = bench(url, "--workload single --model m")
        assert (sum(report["failures"].values()), report["tokens_per_second"]) == (3, 0)
        with pytest.raises(StartupError, match="cannot list the models"):
            bench(url, "--workload single")


def test_a_trace_with_poisson_arrivals(server, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("ContextTokens,GeneratedTokens\n" + "12,3\n30,4\n5,0\n")
    report = bench(server.url, f"--trace {trace} --requests 20 --rate 50 --seed 1")
    assert report["output_tokens"] == 70
    assert server.seen[-1][2] - server.seen[0][2] > 0.1  # about 0.4 s; at once it would be none


def test_unstreamed_chat_with_extra_fields(server):
    server.answer = lambda _: (200, json.dumps(usage(6) | {"choices": [{"message": {}}]}))
    flags = '--workload single --chat --no-stream --extra-body {"temperature":0}'
    assert bench(server.url, flags)["output_tokens"] == 18
    path, body, _ = server.seen[0]
    assert (path, body["temperature"], "stream" in body) == ("/v1/chat/completions", 0, False)


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_prompts_have_their_length_and_share_only_the_common_part(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    for workload in WORKLOADS.values():
        prompts = tokenizer(workload.prompts(Random(0)))["input_ids"]
        shared = workload.num_shared_tokens
        assert [len(ids) - shared for ids in prompts] == [n for n, _ in workload.requests]
        assert len({tuple(ids[:shared]) for ids in prompts}) == 1
        assert len({tuple(ids[: shared + 16]) for ids in prompts}) == len(prompts)
