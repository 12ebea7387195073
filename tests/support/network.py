"""Network namespaces with no way out, for Ray's own commands and for clusters of several nodes."""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import require

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def ip(*arguments):
    subprocess.run([require("ip"), *map(str, arguments)], check=True)


class Namespace:
    """Has only loopback at first. It has no name, and ends with its last user."""

    def __init__(self):
        with _returning():
            if _libc.unshare(_CLONE_NEWNET):
                pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
            self._handle = _current()
            ip("link", "set", "lo", "up")
        self.path = f"/proc/{os.getpid()}/fd/{self._handle.fileno()}"

    @contextmanager
    def entered(self):
        """Moves this thread, and so the sockets, threads and processes that it makes."""
        with _returning():
            _enter(self._handle)
            yield self


def _current():
    return Path("/proc/thread-self/ns/net").open()


def _enter(handle):
    if _libc.setns(handle.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


@contextmanager
def _returning():
    with _current() as before:
        try:
            yield
        finally:
            if os.fstat(before.fileno()).st_ino != Path("/proc/thread-self/ns/net").stat().st_ino:
                _enter(before)
