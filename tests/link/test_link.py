import asyncio
import stat
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from random import Random

import msgspec
import pytest
import zmq
from msgspec.structs import replace

from gaudi_serve.link.hub import Hub
from gaudi_serve.link.peer import Link, LinkLostError, dial
from gaudi_serve.link.protocol import VERSION, Answer, Hello, Peer
from gaudi_serve.link.sockets import open_socket
from gaudi_serve.messages import Abort

pytestmark = pytest.mark.anyio

NEAR = Peer("near", "ingress", node="here", host="", pid=1, actor_name="", model_digest="")
FAR = replace(NEAR, id="far", node="there")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Recorder:
    def __init__(self):
        self.log = []

    def refusal(self, peer):
        return "unwanted" if peer.id == "unwanted" else None

    def joined(self, peer):
        self.log.append(f"{peer.id} joined")

    def received(self, peer, message):
        self.log.append(message)

    def left(self, peer):
        self.log.append(f"{peer.id} left")

    def dropped(self):
        self.log.append("dropped")

    async def sees(self, *entries):
        async with asyncio.timeout(60):
            while len(self.log) < len(entries):
                await asyncio.sleep(0.01)
        assert self.log == list(entries)


@asynccontextmanager
async def running_hub():
    async def poll():
        while True:
            await hub.poll()

    hub = Hub("here", "127.0.0.1", 60, recorder := Recorder())
    task = asyncio.create_task(poll())
    yield hub, recorder
    assert not task.done(), task.exception()
    task.cancel()
    hub.close()


async def join(address, peer, timeout_s=60):
    async def locate():
        return address

    return await dial(locate, peer, timeout_s)


async def until_lost(link):
    with pytest.raises(LinkLostError) as lost:  # noqa: PT012
        while True:
            await link.receive()
    return str(lost.value)


def raw_socket(address):
    raw = open_socket(zmq.DEALER, 60)
    raw.connect(address.file_endpoint)
    return raw


@pytest.mark.parametrize("peer", [NEAR, FAR], ids=["socket file", "TCP"])
async def test_messages_arrive_in_order_and_then_the_end(peer):
    async with running_hub() as (hub, recorder):
        messages = [Abort(str(i)) for i in range(3000)]
        with await join(hub.address, peer) as link:
            for message in messages:
                link.send(message)
            await recorder.sees(f"{peer.id} joined", *messages)
            hub.send(peer.id, Answer(b"yes"))
            while not (answers := await link.receive()):
                pass
            assert answers == [Answer(b"yes")]
        await recorder.sees(f"{peer.id} joined", *messages, f"{peer.id} left")


async def test_sending_does_not_hide_a_message_from_the_task_that_waits(monkeypatch):
    async with running_hub() as (hub, _):
        with await join(hub.address, NEAR) as link:
            monkeypatch.setattr("gaudi_serve.link.sockets.PROBE_PERIOD_S", 600)
            monkeypatch.setattr(hub, "_probe", lambda: None)
            hub.send(NEAR.id, Answer(b"clears the way"))
            while not await link.receive():
                pass
            receiving = asyncio.create_task(link.receive())
            await asyncio.sleep(0.01)
            hub.send(NEAR.id, Answer(b"yes"))
            time.sleep(0.1)
            link.send(Abort("any"))
            assert await asyncio.wait_for(receiving, 10) == [Answer(b"yes")]


@pytest.mark.parametrize("peer", [NEAR, FAR], ids=["socket file", "TCP"])
async def test_a_peer_learns_that_the_hub_has_gone(peer):
    async with running_hub() as (hub, _):
        link = await join(hub.address, peer)
    with link:
        assert await until_lost(link) == "the connection was closed"


async def test_a_peer_gives_up_on_a_hub_that_is_silent():
    hub = Hub("here", "127.0.0.1", 60, Recorder())
    with Link(hub.address, NEAR, timeout_s=0.5) as link:
        assert "silent" in await until_lost(link)
    hub.close()


async def test_dialling_again_ends_the_earlier_link_first():
    async with running_hub() as (hub, recorder):
        with await join(hub.address, NEAR) as old, await join(hub.address, NEAR) as new:
            old.send(Abort("late"))
            assert "dialled again" in await until_lost(old)
            new.send(Abort("new"))
            await recorder.sees("near joined", "near left", "near joined", Abort("new"))


async def test_a_refused_peer_is_told_why():
    async with running_hub() as (hub, recorder):
        with Link(hub.address, replace(NEAR, id="unwanted"), 60) as link:
            assert await until_lost(link) == "unwanted"
        assert recorder.log == []


async def test_garbage_is_dropped_and_counted():
    random = Random(0)
    async with running_hub() as (hub, recorder):
        garbage = [
            *([random.randbytes(random.randrange(1, 200))] for _ in range(200)),
            [b"two", b"frames"],
            [b"\x81\xa1x" + b"\x91" * 1_000_000],
            [msgspec.msgpack.encode(Abort("from a stranger"))],
            [msgspec.msgpack.encode(Hello(VERSION, b"wrong token", NEAR))],
            [msgspec.msgpack.encode(Hello(VERSION + 1, hub.address.token, NEAR))],
        ]
        with raw_socket(hub.address) as raw:
            for frames in garbage:
                raw.send_multipart(frames)
            await recorder.sees(*["dropped"] * len(garbage))
        with await join(hub.address, NEAR):
            assert recorder.log[-1] == "near joined"


async def test_garbage_from_a_member_ends_its_link():
    async with running_hub() as (hub, recorder):
        with await join(hub.address, NEAR) as link:
            link.send({"type": "Abort"})
            assert "could not be read" in await until_lost(link)
        await recorder.sees("near joined", "dropped", "near left")


async def test_tcp_takes_only_peers_that_know_the_key():
    async with running_hub() as (hub, recorder):
        wrong_key = replace(hub.address, server_key=zmq.curve_keypair()[0])
        unencrypted = replace(hub.address, node="there", file_endpoint=hub.address.tcp_endpoint)
        for address in wrong_key, unencrypted:
            with Link(address, FAR, timeout_s=1) as link:
                await until_lost(link)
        port = int(hub.address.tcp_endpoint.rpartition(":")[2])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        with suppress(ConnectionResetError):
            await asyncio.wait_for(reader.read(), 60)  # until it is closed
        writer.close()
        await recorder.sees("dropped", "dropped")


async def test_the_socket_file_is_private():
    async with running_hub() as (hub, _):
        folder = Path(hub.address.file_endpoint.removeprefix("ipc://")).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()
