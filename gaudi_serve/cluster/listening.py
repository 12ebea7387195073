"""The port that ingress replicas share when they do without Serve's proxy."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    with ExitStack() as held:
        try:
            holder = held.enter_context(_bind(Endpoint(host, port), share=False))
            endpoint = Endpoint(*holder.getsockname()[:2])
            # Until a replica listens, only this name keeps a second server of ours away.
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0gaudi-serve {endpoint.url}")
        except OSError as error:
            raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from None
        yield endpoint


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
