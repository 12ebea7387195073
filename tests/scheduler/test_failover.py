"""Workers that die, hang or leave, and requests that harm them."""

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.messages import Fault, Queued
from tests.support.toy_cluster import ToyCluster
from tests.support.toy_worker import CRASH, NAN, expected_output

SETTINGS = QueueSettings(stall_timeout_s=10, worker_wait_timeout_s=60)


def assert_complete(cluster, *requests):
    cluster.run()
    for request in requests:
        assert cluster.output(request.id) == expected_output(request, cluster.spec)


def test_a_request_that_kills_workers_fails_alone_at_the_third():
    cluster = ToyCluster()
    neighbours = [cluster.submit(name, [ord(name)], 20) for name in "ab"]
    cluster.submit("poison", [1, CRASH])
    neighbours.append(cluster.submit("c", [5], 20))
    assert_complete(cluster, *neighbours)
    assert list(cluster.workers) == ["w0'''"]
    assert cluster.failure("poison").fault is Fault.INTERNAL


def test_deaths_are_forgiven_once_a_request_gets_past_them():
    cluster = ToyCluster()
    request = cluster.submit("a", [1], 50)
    for _ in range(6):
        cluster.step(4)
        cluster.kill("w0")
        cluster.add_worker("w0")
    assert_complete(cluster, request)
    assert cluster.scheduler.tally.num_failovers == 6


def test_a_death_does_not_count_against_a_request_in_no_plan():
    cluster = ToyCluster()
    request = cluster.submit("a", [1])
    for _ in range(4):
        cluster.scheduler.roster.dispatch()
        cluster.kill("w0")
        cluster.add_worker("w0")
    assert_complete(cluster, request)


def test_blocks_of_a_failed_request_reach_nobody():
    cluster = ToyCluster(max_num_batched_tokens=32)
    cluster.submit("bad", [1] * 12 + [NAN])
    sharer = cluster.submit("sharer", [1] * 12 + [2])
    assert_complete(cluster, sharer)
    assert_complete(cluster, cluster.submit("later", [1] * 12 + [3]))
    assert cluster.failure("bad").message == "not finite"


def test_a_drain_moves_requests_and_never_counts_as_a_death():
    cluster = ToyCluster()
    request = cluster.submit("a", [1], 30)
    for old, new in zip("0123", "1234", strict=True):
        cluster.send_plans()
        cluster.add_worker(f"w{new}")
        cluster.scheduler.drain_worker(f"w{old}")
        assert not cluster.scheduler.is_drained(f"w{old}")
        cluster.step(2)
        assert cluster.scheduler.is_drained(f"w{old}")
        cluster.kill(f"w{old}")
    assert_complete(cluster, request)
    assert cluster.scheduler.tally.num_failovers == 0


def test_the_last_worker_serves_on_while_it_drains():
    cluster = ToyCluster(num_blocks=16)
    streams = [cluster.submit(name, [ord(name)], 50) for name in "ab"]  # one will be preempted
    cluster.step()
    cluster.scheduler.drain_worker("w0")
    streams.append(cluster.submit("new", [1], 50))
    while not cluster.scheduler.is_drained("w0"):
        cluster.step()
    assert [len(cluster.output(stream.id)) for stream in streams] == [50, 50, 50]


def test_a_worker_that_finishes_no_step_is_given_up_and_an_idle_one_is_not():
    cluster = ToyCluster(SETTINGS, num_workers=2)
    request = cluster.submit("a", [1], 20)
    cluster.step(3)
    cluster.now += 9.9
    assert cluster.scheduler.tick() == []
    cluster.now += 0.2
    assert cluster.scheduler.tick() == ["w0"]
    assert_complete(cluster, request)


def test_a_slow_worker_gets_time_in_proportion_to_its_step():
    cluster = ToyCluster(SETTINGS)
    cluster.submit("a", [1], 2)
    cluster.step(seconds=2)
    cluster.step(seconds=0)  # as when its only row has just ended
    cluster.now += 1000
    cluster.submit("b", [2] * 16)
    cluster.send_plans()
    cluster.now += 2 * 16
    assert cluster.scheduler.tick() == []
    cluster.now += 4 * 2 * 16
    assert cluster.scheduler.tick() == ["w0"]


def test_with_no_worker_each_request_waits_the_stated_time():
    cluster = ToyCluster(SETTINGS, max_num_seqs=1)
    cluster.submit("running", [1], 50)
    cluster.submit("waiting", [2])
    cluster.step(3, seconds=100)
    cluster.kill("w0")
    cluster.now += 59
    late = cluster.submit("late", [3])
    cluster.scheduler.tick()
    assert cluster.scheduler.load().num_waiting == 3

    cluster.now += 2
    cluster.scheduler.tick()
    cluster.add_worker("w1")
    assert_complete(cluster, late)
    assert cluster.failure("running").fault is cluster.failure("waiting").fault is Fault.UNAVAILABLE


def test_a_request_submitted_again_gets_no_token_of_its_earlier_life():
    cluster = ToyCluster()
    request = cluster.submit("a", [1], 9)
    cluster.step(2)
    cluster.scheduler.commit("w0", cluster.workers["w0"].step(cluster.in_flight["w0"].popleft()))
    cluster.scheduler.submit(request)
    assert cluster.scheduler.take_events() == [Queued("a")]
