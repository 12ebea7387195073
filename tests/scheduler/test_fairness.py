"""Who goes next, who is refused, and where a request runs."""

from collections import Counter
from itertools import count
from random import Random

import pytest

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.messages import Fault, Started
from tests.support.toy_cluster import ToyCluster


def start_order(cluster):
    order = []
    while not cluster.scheduler.is_idle:
        cluster.step()
        for name, events in cluster.events.items():
            if name not in order and any(isinstance(event, Started) for event in events):
                order.append(name)
    return order


@pytest.mark.parametrize("tenant", ["account", "user"])
def test_a_flood_that_holds_every_seat_delays_another_tenant_by_a_few_steps(tenant):
    cluster = ToyCluster(max_num_seqs=8, num_blocks=200)
    for number in range(600):
        cluster.submit(str(number), [1, 2], 50, **{tenant: "flood"})
    cluster.step(10)
    cluster.submit("light", [3, 4], **{tenant: "light"})
    cluster.step(3)
    assert cluster.output("light")


def test_a_flood_that_holds_every_block_gives_some_up():
    cluster = ToyCluster(max_num_seqs=16, num_blocks=40)
    for number in range(100):
        cluster.submit(str(number), [number] * 21, 40, user="flood")
    cluster.step(12)
    cluster.submit("light", [3] * 30, user="light")
    cluster.step(5)
    assert cluster.output("light")


def test_tenants_are_served_equal_tokens_whatever_their_requests_and_users():
    cluster = ToyCluster(num_blocks=200)
    for number in range(400):
        cluster.submit(f"a{number}", [number] * 4, 4, account="a", user=str(number))
        cluster.submit(f"b{number}", [number + 500] * 40, 8, account="b")
    cluster.step(200)
    ended = Counter(name[0] for name in cluster.events if len(cluster.output(name)) >= 4)
    assert ended["b"] > 10
    assert ended["a"] * 8 == pytest.approx(ended["b"] * 48, rel=0.15)


def test_priority_orders_one_tenant_and_gains_nothing_over_another():
    cluster = ToyCluster(max_num_seqs=1)
    for name, user, priority in [
        ("a5", "a", 5),
        ("a-1", "a", -1),
        ("a-9", "a", -9),
        ("b9", "b", 9),
    ]:
        cluster.submit(name, [priority + 10] * 2, user=user, priority=priority)
    assert start_order(cluster) == ["a-9", "b9", "a-1", "a5"]


@pytest.mark.parametrize("user_of", [lambda number: "same", str], ids=["one user", "new users"])
def test_long_prompts_do_not_starve_behind_an_endless_run_of_short_ones(user_of):
    cluster, numbers = ToyCluster(num_blocks=18), count()
    cluster.submit("long 1", [1] * 60, 2, user="same")
    cluster.submit("long 2", [2] * 60, 2, user="same")
    for _ in range(400):
        while cluster.scheduler.load().num_waiting < 3:
            number = next(numbers)
            cluster.submit(str(number), [3] * 4, 6, user=user_of(number))
        cluster.step()
    assert len(cluster.output("long 2")) == 2


def test_the_default_queue_holds_a_thousand_requests_and_an_offline_one_any_number():
    for settings, num_requests in ((QueueSettings(), 1000), (None, 3000)):
        cluster = ToyCluster(settings)
        for number in range(num_requests):
            cluster.submit(str(number), [1] * 50)
        assert cluster.scheduler.load().num_waiting == num_requests


@pytest.mark.parametrize("limit", [{"max_num_queued_reqs": 10}, {"max_num_queued_tokens": 40}])
@pytest.mark.parametrize("tenant", ["account", "user"])
def test_a_full_queue_refuses_the_tenant_that_filled_it(limit, tenant):
    cluster = ToyCluster(QueueSettings(**limit))
    for number in range(11):
        cluster.now += 0.5
        cluster.submit(str(number), [1] * 4, **{tenant: "flood"})
    cluster.submit("light", [1] * 4, **{tenant: "light"})
    cluster.submit("accepted before", [1] * 4, was_queued=True, **{tenant: "flood"})
    assert [name for name in cluster.events if cluster.failure(name)] == ["10"]
    failure = cluster.failure("10")
    assert (failure.fault, failure.retry_after_s) == (Fault.OVERLOADED, 5)
    assert next(iter(limit)) in failure.message


def test_made_up_users_neither_unbound_the_queue_nor_shut_out_another_account():
    cluster, random = ToyCluster(QueueSettings(max_num_queued_reqs=20)), Random(0)
    for number in range(200):
        user = "one" if number < 20 else str(random.random())
        cluster.submit(str(number), [1], account="flood", user=user)
    assert cluster.scheduler.load().num_waiting == 30
    cluster.submit("light", [1], account="light")
    assert not cluster.failure("light")


def test_an_empty_queue_takes_a_prompt_longer_than_its_token_limit():
    cluster = ToyCluster(QueueSettings(max_num_queued_tokens=8))
    cluster.submit("a", [1] * 30)
    assert not cluster.failure("a")


def test_requests_bind_late_and_spread_over_workers():
    cluster = ToyCluster(num_workers=2, max_num_seqs=2)
    for number in range(6):
        cluster.submit(str(number), [number], 30)
    cluster.step()
    cluster.add_worker("late")
    cluster.step()
    assert cluster.running() == {"w0": 2, "w1": 2, "late": 2}


def large_cluster():
    sizes = {"block_size": 128, "max_model_len": 2048, "max_num_batched_tokens": 1024}
    return ToyCluster(num_workers=4, max_num_seqs=32, **sizes)


def test_a_conversation_returns_to_the_worker_that_holds_it():
    cluster = large_cluster()
    for turn, order in ((1, range(8)), (2, (5, 2, 7, 0, 3, 6, 1, 4))):
        for chat in order:
            cluster.submit(f"{chat}.{turn}", [chat] * 520 * turn, 2)
        cluster.run()
    assert [cluster.num_cached(f"{chat}.2") for chat in range(8)] == [512] * 8


def test_a_popular_prefix_does_not_pile_load_on_one_worker():
    cluster = large_cluster()
    for number in range(40):
        cluster.submit(str(number), [1] * 512 + [number], 30)
    cluster.step(2)
    assert sorted(cluster.running().values()) == [10] * 4
    assert cluster.num_prefilled() == 4 * 512 + 40
