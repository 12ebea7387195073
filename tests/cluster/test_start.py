"""What `gaudi-serve serve` contacts, and how it refuses to start."""

import ipaddress
import re
import signal

import psutil
import pytest

from tests.support.checkpoints import load_reference, reference_greedy
from tests.support.network import Namespace, ip
from tests.support.programs import require
from tests.support.server import is_gone, run_process, run_server, serve_command, wait_for
from tests.support.streams import KINDS, make_bodies, run_streams

slow = pytest.mark.slow


def test_embedded_ray_tries_no_address_but_loopback(tiny_model, tmp_path):
    """It runs two ranks, which also shows that they give one rank's tokens."""
    trace = tmp_path / "trace"
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    strace = [require("strace"), "--seccomp-bpf", "-f", "-qq", "-s0", "-e", calls, "-o", trace]
    flags = ["--device", "portable", "--dtype", "float32", "--tensor-parallel-size", 2]
    with Namespace().entered():
        # A routable address for Ray to be tempted by. Its cable ends in this namespace too.
        ip("link", "add", "out", "type", "veth", "peer", "name", "nowhere")
        ip("address", "add", "192.0.2.1/24", "dev", "out")
        ip("link", "set", "out", "up")
        ip("route", "add", "default", "dev", "out")
        with run_server(tiny_model, *flags, prefix=strace) as server:
            bodies = make_bodies(4, max_tokens=16, kinds=KINDS[:1])
            streams = run_streams(server, bodies)
            (command,) = psutil.Process(server.process.pid).children()
            worker = psutil.Process(server.status()["workers"][0]["pid"])
            assert worker.environ()["HOME"] == command.environ()["HOME"]
            command.send_signal(signal.SIGINT)
            assert server.process.wait(120) == 0
    reference = load_reference(tiny_model)
    expected = [reference_greedy(reference, body["prompt"], 16) for body in bodies]
    assert [stream.token_ids for stream in streams] == expected
    tried = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert tried
    assert all(ipaddress.ip_address(a.removeprefix("::ffff:")).is_loopback for a in tried), tried
    assert "htons(53)" not in trace.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workers", "0"], "setting 'workers'"),
        (["--workers", "3", "--max-workers", "2"], "'max_workers' is 2, below 'workers' (3)"),
        (["--api-key", ""], "--api-key is given, but holds no key"),
        (["--host", "192.0.2.1"], "cannot listen on 192.0.2.1"),
        (["--device", "tpu"], "there is no device 'tpu'"),
        (["--device", "hpu"], "Gaudi"),
        pytest.param(["--kv-cache-memory-bytes", "1000"], "kv_cache_memory_bytes", marks=slow),
        pytest.param(["--tensor-parallel-size", "3"], "tensor_parallel_size", marks=slow),
        pytest.param(["--chat-template", "{% if"], "template", marks=slow),
    ],
)
def test_a_bad_start_gets_one_line(tiny_model, flags, message):
    assert message in refusal(tiny_model, "--device", "portable", *flags)


def test_a_replica_that_cannot_start_gets_one_line(tmp_path):
    assert "config.json" in refusal(tmp_path)


def refusal(model, *flags):
    with run_process(serve_command(model, "--port", 0, *flags)) as (process, log):
        assert process.wait() == 1
        (line,) = [line for line in log().splitlines() if " INFO " not in line]
    assert line.startswith("error: ")
    return line


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_start_leaves_nothing(tiny_model, number):
    def replicas_are_starting():
        processes[:] = psutil.Process(process.pid).children(recursive=True)
        return any("ServeRepli" in child.name() for child in processes)

    processes = []
    with run_process(serve_command(tiny_model, "--port", 0)) as (process, log):
        wait_for(replicas_are_starting)
        process.send_signal(number)
        assert process.wait(60) == 0
        wait_for(lambda: all(map(is_gone, processes)), 60)
        assert "Traceback" not in log()


@slow
def test_killing_the_command_leaves_nothing(tiny_model):
    with run_server(tiny_model, "--device", "portable") as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        replicas = [process for process in processes if "ServeRepli" in process.name()]
        assert len(replicas) == 3
        server.process.kill()
        wait_for(lambda: all(map(is_gone, replicas)), 30)
        wait_for(lambda: all(map(is_gone, processes)))  # Ray's two agents take a minute to give up


@slow
def test_the_command_exits_when_ray_dies(tiny_model):
    with run_server(tiny_model, "--device", "portable") as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        next(process for process in processes if process.name() == "raylet").kill()
        assert server.process.wait(120) == 1
        assert "error: Ray has died" in server.log()
        wait_for(lambda: all(map(is_gone, processes)), 60)
