"""The port that ingress replicas share when they do without Serve's proxy."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gaudi_serve.errors import StartupError


class Endpoint(NamedTuple):
    host: str
    port: int

    @property
    def url(self) -> str:
        return (
            f"http://[{self.host}]:{self.port}"
            if ":" in self.host
            else f"http://{self.host}:{self.port}"
        )

    @property
    def from_here(self) -> "Endpoint":
        """Where a client on this machine connects to."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))


@contextmanager
def reserve(host: str, port: int) -> Iterator[Endpoint]:
    """Hold a port that nobody has, so that replicas can share it and another server cannot."""
    try:
        holder = _bind(Endpoint(host, port), share=False)
    except OSError as error:
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    with holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        yield Endpoint(*holder.getsockname()[:2])


def join(endpoint: Endpoint) -> socket.socket:
    return _bind(endpoint, share=True)


def _bind(endpoint: Endpoint, share: bool) -> socket.socket:
    bound = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, share)
    try:
        bound.bind(endpoint)
    except OSError:
        bound.close()
        raise
    return bound
