"""Whole clusters that take minutes: `pytest -m slow`."""

import json

import psutil
import pytest

from gaudi_serve.pipeline import Pipeline
from tests.support.gaudi import gaudi_environment
from tests.support.network import Namespace, ip
from tests.support.null_server import CRASH, HANG, run_null_server
from tests.support.ray_cluster import ray_cluster, read_config, set_num_workers
from tests.support.server import run_server, wait_for
from tests.support.streams import (
    KINDS,
    all_finished,
    make_bodies,
    outcomes,
    run_streams,
    under_load,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_workers_scale_up_and_down_under_load(tiny_model):
    flags = ["--max-workers", 2, "--max-num-seqs", 8, "--dtype", "float32"]
    with run_server(
        tiny_model, *flags, "--scale-up-delay-s", 1, "--scale-down-delay-s", 3
    ) as server:
        with under_load(server, num_streams=2):
            assert len(server.ready_workers()) == 1
            with under_load(server, num_streams=48):
                wait_for(lambda: len(server.ready_workers()) == 2)
                wait_for(lambda: all(worker["steps"] for worker in server.ready_workers()))
            wait_for(lambda: len(server.status()["workers"]) == 1)
        assert server.status()["requests"]["error"] == 0


def test_a_dead_rank_fails_its_group_over(tiny_model):
    def followers():
        children = psutil.Process(server.process.pid).children(recursive=True)
        return [child for child in children if child.name().startswith("ray::Follower")]

    with run_server(tiny_model, "--dtype", "float32", "--tensor-parallel-size", 2) as server:
        bodies = make_bodies(4, 1000)
        calm = run_streams(server, bodies)
        first = server.ready_workers()
        streams = run_streams(server, bodies, lambda _: followers()[0].kill(), after_tokens=20)
        assert all_finished(streams)
        assert outcomes(streams) == outcomes(calm)
        assert server.ready_workers()[0]["pid"] != first[0]["pid"]
        psutil.Process(server.ready_workers()[0]["pid"]).kill()
        wait_for(lambda: not followers())
        assert outcomes(run_streams(server, bodies)) == outcomes(calm)


@pytest.mark.parametrize("prompt", [CRASH, HANG], ids=["crash", "hang"])
def test_a_request_that_kills_workers_fails_alone(tiny_model, prompt):
    with run_null_server(tiny_model, stall_timeout_s=3) as server:
        bodies = make_bodies(6, 1900, kinds=KINDS[:1])
        calm = run_streams(server, bodies)
        *neighbours, killer = run_streams(server, [*bodies, {"prompt": prompt}])
        assert killer.status == 500
        assert outcomes(neighbours) == outcomes(calm)


def test_two_nodes_survive_the_loss_of_the_link_between_them(tiny_model):
    head, other = Namespace(), Namespace()
    with head.entered():
        ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", other.path)
    for number, namespace in enumerate([head, other], start=1):
        with namespace.entered():
            ip("address", "add", f"192.0.2.{number}/24", "dev", "wire")
            ip("link", "set", "wire", "up")

    def cut(streams):
        wait_for(lambda: all(worker["running"] for worker in service.ready_workers()))
        ip("link", "set", "wire", "down")

    with ray_cluster("--num-cpus=1", namespace=head, host="192.0.2.1") as cluster:
        cluster.start_node(other, "192.0.2.2", f"--address={cluster.address}", "--num-cpus=1")
        config = read_config("cpu.yaml", model=str(tiny_model), dtype="float32")
        (service,) = cluster.run(set_num_workers(config, 2))
        wait_for(lambda: len(service.ready_workers()) == 2)
        bodies = make_bodies(8, 1000)
        calm = run_streams(service, bodies)
        assert {w["node"] for w in service.ready_workers() if w["steps"]} == {
            "192.0.2.1",
            "192.0.2.2",
        }
        streams = run_streams(service, bodies, cut)
        print("longest pause:", max(stream.longest_pause_s for stream in streams))
        assert outcomes(streams) == outcomes(calm)
        assert [worker["node"] for worker in service.ready_workers()] == ["192.0.2.1"]


@pytest.mark.parametrize("name", ["cpu.yaml", "two-models.yaml"])
def test_a_cpu_config_runs_as_it_is(name):
    config = read_config(name)
    for application in config["applications"]:  # the cluster has no way out, so download here
        with Pipeline(application["args"]["model"], device="portable", max_model_len=64):
            pass
    with ray_cluster("--num-cpus=2") as cluster:
        for service in cluster.run(config):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = service.client().chat.completions.create(
                model=service.model, messages=messages, temperature=0, max_completion_tokens=20
            )
            assert "Paris" in reply.choices[0].message.content


@pytest.fixture(scope="module")
def two_cards(tmp_path_factory):
    env = gaudi_environment(tmp_path_factory.mktemp("gaudi"), modules=(0, 1), memory_bytes=2**28)
    with ray_cluster(f"--resources={json.dumps({'HPU': 2})}", env=env) as cluster:
        yield cluster


def shrunk(name, model):
    """The config with a tiny model, few graphs, and two cards in the place of eight."""
    sizes = {"max_model_len": 128, "max_num_seqs": 2, "max_num_batched_tokens": 128}
    config = read_config(
        f"{name}.yaml", model=str(model), max_graphs=2, stall_timeout_s=150, **sizes
    )
    config["http_options"]["host"] = "127.0.0.1"
    (application,) = config["applications"]
    application["name"] = name
    application["args"].pop("ingress_replicas", None)
    for values in application["args"], *application.get("deployments", []):
        values |= {key: 2 for key, value in values.items() if value == 8}
    return config


@pytest.mark.parametrize(
    "name", ["gaudi", "gaudi-8-cards", "gaudi-tensor-parallel", "gaudi-autoscaling", "rayservice"]
)
def test_a_gaudi_config_runs_on_the_double(two_cards, tiny_model, name):
    (service,) = two_cards.run(shrunk(name, tiny_model))
    assert all_finished(run_streams(service, make_bodies(8, 8, kinds=KINDS[:3])))
    assert all(worker["steps"] for worker in service.ready_workers())
    assert service.status()["compiles_after_warmup"] == 0


def test_a_gaudi_worker_notices_that_its_request_for_a_card_was_replaced(two_cards, tiny_model):
    config = shrunk("gaudi", tiny_model)
    config["applications"][0]["deployments"] = [{"name": "Worker", "ray_actor_options": {}}]
    two_cards.deploy(config)
    assert "Ray gave this worker no HPU" in two_cards.failure("gaudi")
