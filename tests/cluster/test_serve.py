"""`gaudi-serve serve` with two workers and two ingresses. The last test stops it."""

import json
import os
import resource
import time

import psutil
import pytest

from tests.support.checkpoints import load_reference, reference_greedy
from tests.support.programs import require
from tests.support.server import is_gone, run_process, run_server, serve_command, wait_for
from tests.support.streams import KINDS, all_finished, make_bodies, outcomes, run_streams

KEY, FILE_KEY, VARIABLE_KEY = "flag-secret", "file-secret", "variable-secret"
PLAIN = KINDS[:2]


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    (key_file := tmp_path_factory.mktemp("keys") / "keys").write_text(FILE_KEY)
    # On the cpu device, this model's streams would be over before a test could disturb them.
    with run_server(
        tiny_model,
        *("--device", "portable", "--dtype", "float32", "--workers", 2, "--ingress-replicas", 2),
        *("--max-num-seqs", 16, "--max-num-queued-reqs", 1000, "--drain-timeout-s", 8),
        *("--api-key", KEY, "--api-key-file", key_file, "--log-format", "json"),
        env={"GAUDI_SERVE_API_KEY": VARIABLE_KEY},
        prefix=[require("prlimit"), "--nofile=1024:"],  # as most shells have it
    ) as server:
        yield server


@pytest.fixture(autouse=True)
def _whole_cluster(server):
    wait_for(lambda: len(server.ready_workers()) == len(server.status()["ingresses"]) == 2)


def test_both_workers_give_the_tokens_of_transformers(server, tiny_model):
    bodies = make_bodies(24, max_tokens=12, kinds=KINDS[:1])
    reference = load_reference(tiny_model)
    expected = [reference_greedy(reference, body["prompt"], 12) for body in bodies]
    assert [stream.token_ids for stream in run_streams(server, bodies)] == expected
    assert all(worker["steps"] for worker in server.ready_workers())


def test_the_openai_client_chats(server):
    chunks = server.client().chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Hello"}],
        max_completion_tokens=5,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    assert list(chunks)[-1].usage.completion_tokens == 5


def test_keys_come_from_a_flag_a_file_and_a_variable(server):
    def status(key):
        return server.http.get("/status", headers={"Authorization": f"Bearer {key}"}).status_code

    assert [status(key) for key in (KEY, FILE_KEY, VARIABLE_KEY, "other")] == [200, 200, 200, 401]


def test_logs_are_json_and_hold_no_key_or_prompt(server):
    body = {"model": server.model, "prompt": "a secret prompt", "max_tokens": 1}
    request_id = server.http.post("/v1/completions", json=body).json()["id"]
    wait_for(lambda: request_id in server.log())
    lines = [json.loads(line) for line in server.log().splitlines()]
    assert request_id in [line.get("request_id") for line in lines]
    assert "secret" not in server.log() + json.dumps(server.status())


def test_every_ingress_reports_the_whole_cluster(server):
    run_streams(server, make_bodies(4, max_tokens=4))
    # Each scrape is a new connection, which either ingress may take.
    (total,) = {server.metrics()["vllm:generation_tokens_total"] for _ in range(12)}
    assert total >= 16


def test_a_second_server_cannot_take_the_port(server, tiny_model):
    port = server.url.rpartition(":")[2]
    with run_process(serve_command(tiny_model, "--port", port)) as (process, log):
        assert process.wait() == 1
        assert log() == f"error: cannot listen on 127.0.0.1 port {port}: Address already in use\n"


def test_a_flood_does_not_hold_up_another_tenant(server):
    def latecomer(streams):
        wait_for(lambda: server.status()["queue"]["waiting"] > 300)
        body = {"model": server.model, "prompt": "Hello", "max_tokens": 1, "user": "other"}
        before = server.status()["requests"]["length"]
        server.http.post("/v1/completions", json=body).raise_for_status()
        overtaken_by.append(server.status()["requests"]["length"] - before)

    overtaken_by = []
    flood = [body | {"user": "flood"} for body in make_bodies(600, 100, kinds=PLAIN)]
    assert all_finished(run_streams(server, flood, latecomer))
    assert overtaken_by[0] < 60  # a tenth of the flood


@pytest.mark.slow
def test_2000_clients_each_get_an_answer_or_a_429(server):
    def resident_bytes():
        status = server.status()
        replicas = [status["scheduler"], *status["ingresses"]]
        return sum(psutil.Process(replica["pid"]).memory_info().rss for replica in replicas)

    def watch_health(streams):
        while not all(stream.finish_reason or stream.error for stream in streams):
            assert server.is_healthy()
            time.sleep(0.2)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    levels = [resident_bytes()]
    for seed in range(2):
        streams = run_streams(server, make_bodies(2000, 32, seed, PLAIN), watch_health)
        answered = [stream for stream in streams if stream.status != 429]
        assert len(answered) >= 1000
        assert all(len(stream.token_ids) == 32 for stream in answered)
        assert all("Retry-After" in s.headers for s in streams if s.status == 429)
        levels.append(resident_bytes())
    print("resident MiB:", [level >> 20 for level in levels], "answered:", len(answered))
    assert levels[2] - levels[1] < 32 << 20


def test_a_dead_ingress_takes_only_its_own_connections(server):
    def kill_an_ingress(streams):
        wait_for(lambda: all(stream.token_ids for stream in streams))
        psutil.Process(server.status()["ingresses"][0]["pid"]).kill()

    aborts = server.status()["requests"]["abort"]
    streams = run_streams(server, make_bodies(20, 600, kinds=PLAIN), kill_an_ingress)
    cut = [stream for stream in streams if stream.error]
    assert 0 < len(cut) < len(streams)
    assert not any(stream.finish_reason for stream in cut)
    assert all_finished([stream for stream in streams if not stream.error])
    wait_for(lambda: server.status()["requests"]["abort"] == aborts + len(cut))
    assert [worker["kv_cache_usage"] for worker in server.ready_workers()] == [0, 0]


def test_a_killed_worker_is_replaced_on_cores_of_its_own(server):
    def kill_a_worker(_):
        psutil.Process(max(server.ready_workers(), key=lambda w: w["running"])["pid"]).kill()

    def have_disjoint_cores():
        cores = [
            {
                core
                for t in psutil.Process(w["pid"]).threads()
                for core in os.sched_getaffinity(t.id)
            }
            for w in server.ready_workers()
        ]
        return len(cores) == 2 and not cores[0] & cores[1]

    bodies = make_bodies(8, 400)
    calm = run_streams(server, bodies)
    assert outcomes(run_streams(server, bodies, kill_a_worker, after_tokens=20)) == outcomes(calm)
    assert server.status()["requests"]["failovers"] > 0
    if len(os.sched_getaffinity(0)) > 1:
        wait_for(have_disjoint_cores)


def test_sigterm_lets_streams_finish_or_end_with_an_error_and_leaves_nothing(server):
    def terminate(_):
        wait_for(lambda: server.status()["queue"]["waiting"] > 500)
        server.process.terminate()
        wait_for(lambda: not server.is_healthy())

    processes = psutil.Process(server.process.pid).children(recursive=True)
    short = make_bodies(16, 100, kinds=PLAIN)
    endless = [
        body | {"n": 8, "user": "endless"} for body in make_bodies(100, 1900, kinds=PLAIN[1:])
    ]
    streams = run_streams(server, short + endless, terminate)
    assert all_finished(streams[: len(short)])
    unfinished = [stream for stream in streams if stream.error]
    assert unfinished
    assert all("shutting down" in str(stream.error) for stream in unfinished)
    assert server.process.wait(120) == 0
    wait_for(lambda: all(map(is_gone, processes)), 30)
    assert "Traceback" not in server.log()
