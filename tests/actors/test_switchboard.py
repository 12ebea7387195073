"""An ingress's engine, the switchboard and workers' steppers, over real sockets but without Ray."""

import asyncio
import json
from functools import partial

import pytest
from msgspec.structs import replace

from gaudi_serve.actors.stepper import Stepper
from gaudi_serve.actors.switchboard import Switchboard
from gaudi_serve.cluster.engine import LinkedEngine
from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.link.peer import Link, LinkLostError, dial
from gaudi_serve.link.protocol import Peer, Starting, Warm
from gaudi_serve.messages import Failed, Fault, Progress, Request, Sampling, StepResult, Token
from gaudi_serve.scheduler import Scheduler
from tests.support.null_executor import NullExecutor

pytestmark = pytest.mark.anyio

TOKEN_ID = 10
PROMPT = [1, 2, 3]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0)


class Stream:
    def __init__(self, name, max_tokens):
        self.request = Request(name, PROMPT, len(PROMPT), Sampling(max_tokens, seed=0))
        self.failure = None

    def receive(self, event):
        if isinstance(event, Failed):
            self.failure = event
        elif isinstance(event, Token):
            assert event.position == len(self.request.token_ids)
            token_ids = [*self.request.token_ids, event.token_id]
            self.request = replace(self.request, token_ids=token_ids)

    @property
    def output(self):
        return self.request.token_ids[len(PROMPT) :]

    async def is_whole(self):
        num_tokens = self.request.sampling.max_tokens
        await until(lambda: self.failure or len(self.output) == num_tokens)
        return self.output == [TOKEN_ID] * num_tokens


class Rig:
    def __init__(self):
        self.tasks = {}
        self.ended = []
        self.switchboard = None

    def start_scheduler(self, **settings):
        self.scheduler = Scheduler(QueueSettings(**settings))
        self.switchboard = Switchboard(
            self.scheduler,
            node="here",
            host="127.0.0.1",
            timeout_s=60,
            model_digest="model",
            end_worker=self.ended.append,
        )
        self.tasks["scheduler"] = asyncio.create_task(self.switchboard.run())

    def kill_scheduler(self):
        self.tasks.pop("scheduler").cancel()
        self.switchboard.hub.close()
        self.switchboard = None

    async def locate(self):
        if not self.switchboard:
            raise ConnectionError
        return self.switchboard.hub.address

    def dialer(self, name, role):
        return partial(dial, self.locate, make_peer(name, role), 60)

    def start_ingress(self, name="ingress", **settings):
        engine = LinkedEngine(self.dialer(name, "ingress"), QueueSettings(**settings))
        self.tasks[name] = asyncio.create_task(engine.run())
        return engine

    async def start_worker(self, name, max_num_seqs=8):
        executor = NullExecutor(TOKEN_ID, max_num_seqs=max_num_seqs)
        stepper = Stepper(executor.spec, executor.step, self.dialer(name, "worker"))
        self.tasks[name] = asyncio.create_task(stepper.run())
        await until(lambda: name in self.scheduler.status()["workers"])
        return stepper


def make_peer(name, role):
    return Peer(name, role, "here", "127.0.0.1", 1, name, "model", fingerprint="weights")


def submit(engine, count, max_tokens=300):
    streams = [Stream(f"{id(engine)}-{i}", max_tokens) for i in range(count)]
    for stream in streams:
        engine.submit(stream)
    return streams


async def all_whole(streams):
    return all([await stream.is_whole() for stream in streams])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig():
    rig = Rig()
    yield rig
    if rig.switchboard:
        rig.kill_scheduler()
    for task in rig.tasks.values():
        assert not task.done() or task.cancelled() or not task.exception(), task.exception()
        task.cancel()


async def test_each_ingress_gets_its_own_tokens(rig):
    rig.start_scheduler()
    streams = submit(rig.start_ingress("a"), 10) + submit(rig.start_ingress("b"), 10)
    await rig.start_worker("worker")
    assert await all_whole(streams)


async def test_streams_outlive_the_scheduler(rig):
    rig.start_scheduler()
    await rig.start_worker("worker")
    engine = rig.start_ingress()
    streams = submit(engine, 12)
    await until(lambda: len(streams[0].output) > 20)
    rig.kill_scheduler()
    await until(lambda: not engine.is_ready)
    with pytest.raises(ConnectionError):
        await engine.status()
    rig.start_scheduler()
    assert await all_whole(streams)


async def test_a_leaving_worker_hands_its_requests_over(rig):
    rig.start_scheduler()
    first = await rig.start_worker("first")
    streams = submit(rig.start_ingress(), 4, max_tokens=2000)
    await until(lambda: streams[0].output)
    await rig.start_worker("second")
    first.leave()
    await rig.tasks["first"]
    assert len(streams[0].output) < 2000
    assert await all_whole(streams)


async def test_the_last_worker_serves_the_queue_before_it_leaves(rig):
    rig.start_scheduler()
    worker = await rig.start_worker("worker", max_num_seqs=2)
    streams = submit(rig.start_ingress(), 6)
    await until(lambda: streams[0].output)
    worker.leave()
    assert await all_whole(streams)
    await rig.tasks["worker"]


async def test_the_requests_of_a_dead_ingress_are_aborted(rig):
    rig.start_scheduler()
    submit(rig.start_ingress(), 3)
    await until(lambda: not rig.scheduler.is_idle)
    rig.tasks["ingress"].cancel()
    await until(lambda: rig.scheduler.is_idle)
    assert rig.switchboard.hub.peers == []


async def test_a_worker_that_hangs_is_ended(rig):
    rig.start_scheduler(stall_timeout_s=0.1)
    with await rig.dialer("hung", "worker")() as link:
        link.send(Warm(NullExecutor(TOKEN_ID).spec))
        (stream,) = submit(rig.start_ingress(), 1)
        await until(lambda: rig.ended)
    assert [peer.id for peer in rig.ended] == ["hung"]
    assert not stream.failure


async def test_a_result_out_of_turn_is_counted_and_ends_the_link(rig):
    rig.start_scheduler()
    with await rig.dialer("worker", "worker")() as link:
        link.send(Warm(NullExecutor(TOKEN_ID).spec))
        link.send(StepResult(7, []))
        await until(lambda: not rig.switchboard.hub.peers)
    assert rig.scheduler.tally.num_dropped_messages == 1
    assert not rig.scheduler.is_ready


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"model_digest": "other"}, "another model"), ({"fingerprint": "other"}, "checkpoint")],
)
async def test_a_worker_with_another_model_is_refused(rig, change, reason):
    rig.start_scheduler()
    await rig.start_worker("worker")
    stranger = replace(make_peer("stranger", "worker"), **change)
    with Link(await rig.locate(), stranger, 60) as link, pytest.raises(LinkLostError, match=reason):
        await asyncio.wait_for(read_forever(link), 60)


async def read_forever(link):
    while True:
        await link.receive()


async def test_without_a_scheduler_requests_wait_and_then_fail(rig):
    engine = rig.start_ingress(worker_wait_timeout_s=0.2, max_num_queued_reqs=2)
    streams = submit(engine, 3)
    assert [stream.failure for stream in streams[:2]] == [None, None]
    await until(lambda: all(stream.failure for stream in streams))
    faults = [stream.failure.fault for stream in streams]
    assert faults == [Fault.UNAVAILABLE, Fault.UNAVAILABLE, Fault.OVERLOADED]


async def test_a_listener_that_raises_fails_alone(rig):
    rig.start_scheduler()
    await rig.start_worker("worker")
    broken, sound = submit(engine := rig.start_ingress(), 2)
    await until(lambda: broken.output)
    broken.request = replace(broken.request, token_ids=PROMPT)  # its next token will not fit
    assert await sound.is_whole()
    assert broken.failure.fault is Fault.INTERNAL
    assert engine.is_ready


async def test_status_shows_a_worker_that_is_starting(rig):
    rig.start_scheduler()
    engine = rig.start_ingress()
    await rig.start_worker("warm")
    await until(lambda: engine.is_ready)
    with await rig.dialer("cold", "worker")() as link:
        link.send(Starting(Progress("warm-up", 1, 4)))
        while "warm-up" not in json.dumps(status := await engine.status()):
            pass
    assert {w["id"]: w["state"] for w in status["workers"]} == {"warm": "ready", "cold": "starting"}
