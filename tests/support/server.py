"""Starts `gaudi-serve serve` on a free port, and ends it with all that it started."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import require

ROOT = Path(__file__).parents[2]
PATIENCE_S = 300


def wait_for(condition, timeout_s=PATIENCE_S, period_s=0.1):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"nothing happened within {timeout_s} s"
        time.sleep(period_s)
    return value


class Service:
    """A server's HTTP interface."""

    def __init__(self, url, model, api_key=None):
        self.url, self.model, self.api_key = url, model, api_key
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            limits=httpx.Limits(max_keepalive_connections=0),  # tests kill what it would keep
            timeout=PATIENCE_S,
            trust_env=False,
        )

    def client(self):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def status(self):
        return self.http.get("/status").raise_for_status().json()

    def ready_workers(self):
        """Empty while the server cannot tell."""
        with suppress(httpx.HTTPError):
            return [worker for worker in self.status()["workers"] if worker["state"] == "ready"]
        return []

    def metrics(self):
        """Each series by its name, summed over its labels."""
        totals = {}
        text = self.http.get("/metrics").raise_for_status().text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
        return totals


class Server(Service):
    def __init__(self, url, model, api_key, process, log):
        super().__init__(url, model, api_key)
        self.process = process
        self.log = log  # returns all that the command has printed


def serve_command(model, *flags):
    return [sys.executable, "-m", "gaudi_serve", "serve", str(model), *map(str, flags)]


@contextmanager
def run_process(command, env=None):
    """Yields the process and a function that reads its output. Nothing of it is left afterwards."""
    with tempfile.TemporaryDirectory(prefix="gs", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "log")
        env = os.environ | {"TMPDIR": folder} | (env or {})
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(ROOT)]))
        command = [require("setpriv"), "--pdeathsig=KILL", *command]  # even if the tests are killed
        with log.open("w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=env)
        try:
            yield process, log.read_text
        except BaseException:
            print(log.read_text()[-20_000:])
            raise
        finally:
            kill_tree(process)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_tree(process):
    if process.poll() is None:
        for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def announced_url(process, log):
    def find():
        assert process.poll() is None, "the server did not start"
        return re.search(r"serving .* at (http://[^\s\"]+)", log())

    return wait_for(find)[1]


@contextmanager
def run_server(model, *flags, env=None, prefix=()):
    """A ready server. `prefix` is a command to run it under."""
    # A busy test machine must not pass for a hung worker. A later flag overrides these.
    flags = ["--port", "0", "--stall-timeout-s", "150", *map(str, flags)]
    given = dict(pairwise(flags))
    with run_process([*prefix, *serve_command(model, *flags)], env) as (process, log):
        url = announced_url(process, log)
        name = given.get("--served-model-name", str(model))
        server = Server(url, name, given.get("--api-key"), process, log)
        with closing(server.http):
            yield server
