"""Starts a server from a shell command, and ends it with all that it started."""

import shlex
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    def resident_bytes(self) -> int:
        """Over all its processes, counting a shared page once."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total


@contextmanager
def serve(command: str) -> Iterator[Server]:
    """Run a command that has `{port}` in it, until its `/health` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        arguments = shlex.split(command.replace("{port}", str(port)))
        process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.perf_counter() > started + START_TIMEOUT_S:
                    log.seek(0)
                    raise SystemExit(f"{command} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, process, time.perf_counter() - started)
        finally:
            _end(process)


def _is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def _end(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=30)[1]:
            survivor.kill()
