"""The configs of deploy/, and `serve deploy` on a cluster that `ray start` made."""

import copy

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from benchmarks.chaos import FAULTS, Chaos
from gaudi_serve.cluster import build_app
from gaudi_serve.errors import StartupError
from tests.support.ray_cluster import ray_cluster, read_config, set_num_workers
from tests.support.server import ROOT, run_process, run_server, serve_command, wait_for
from tests.support.streams import all_finished, make_bodies, run_streams, under_load

CONFIGS = sorted(path.name for path in (ROOT / "deploy").glob("*.yaml"))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_fits_the_schemas(name):
    config = read_config(name)
    parsed = ServeDeploySchema.model_validate(config)
    assert parsed.model_dump(exclude_unset=True) == config  # Ray ignores some unknown keys
    assert "host" in config["http_options"]
    for application in parsed.applications:
        assert application.import_path == "gaudi_serve.cluster:build_app"
        assert build_app(application.args)
        assert {deployment.name for deployment in application.deployments} <= {"Worker"}


def test_the_rayservice_gives_ray_the_cards_of_its_pod():
    cluster = yaml.safe_load((ROOT / "deploy/rayservice.yaml").read_text())["spec"]
    (group,) = cluster["rayClusterConfig"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    resources = yaml.safe_load(yaml.safe_load(group["rayStartParams"]["resources"]))
    (workers,) = read_config("rayservice.yaml")["applications"][0]["deployments"]
    cards = container["resources"]["limits"]["habana.ai/gaudi"]
    assert resources["HPU"] == cards == workers["num_replicas"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"max_num_seq": 4}, "unknown setting 'max_num_seq'"),
        ({"workers": "many"}, "setting 'workers'"),
        ({"scale_up_delay_s": 1}, "'scale_up_delay_s' has no effect without 'max_workers'"),
        ({"api_key": "hidden"}, "set GAUDI_SERVE_API_KEY"),
        ({"device": "auto"}, "must name its 'device'"),
    ],
)
def test_bad_args_are_named(args, message):
    with pytest.raises(StartupError, match=message):
        build_app({"model": "any", "device": "cpu"} | args)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster("--num-cpus=4") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def config(tiny_model):
    return read_config("cpu.yaml", model=str(tiny_model), dtype="float32", stall_timeout_s=5)


def test_serve_status_says_that_there_are_no_cards(cluster):
    cluster.deploy(read_config("gaudi.yaml"))
    assert "needs 1 HPU, but the Ray cluster has 0" in cluster.failure("llama")


@pytest.mark.slow
def test_serve_status_names_a_misspelt_key(cluster):
    cluster.deploy(read_config("cpu.yaml", max_num_seq=4))
    assert "unknown setting 'max_num_seq'" in cluster.failure("smollm")


@pytest.fixture(scope="module")
def chaos(cluster, config):
    return Chaos(cluster, config)


@pytest.mark.parametrize("fault", FAULTS)
def test_streams_come_through_a_fault_unchanged(chaos, fault):
    result = chaos.run_round(fault, num_streams=8, max_tokens=1900)
    print(result)
    assert result.num_hit > 0
    assert (result.num_lost, result.num_changed) == (0, 0)


@pytest.mark.slow
def test_changing_the_number_of_workers_fails_no_request(cluster, config):
    (service,) = cluster.run(set_num_workers(config, 1))
    scheduler = service.status()["scheduler"]
    with under_load(service):
        for count in 2, 1:
            cluster.deploy(set_num_workers(config, count))
            wait_for(lambda count=count: len(service.ready_workers()) == count)
    assert service.status()["scheduler"] == scheduler


@pytest.mark.slow
def test_changing_the_args_fails_no_request(cluster, config):
    (service,) = cluster.run(config)
    scheduler = service.status()["scheduler"]
    changed = copy.deepcopy(config)
    changed["applications"][0]["args"]["max_num_seqs"] = 64
    with under_load(service):
        cluster.deploy(changed)
        wait_for(lambda: service.ready_workers() and service.status()["scheduler"] != scheduler)
        cluster.run(changed)


def test_joining_leaves_the_other_applications_alone(cluster, config, tiny_model):
    (service,) = cluster.run(config)
    flags = ["--address", cluster.address, "--device", "portable"]
    taken = serve_command(tiny_model, *flags, "--port", 0, "--name", "smollm")
    with run_process(taken, cluster.env) as (process, log):
        assert process.wait() == 1
        assert (
            log() == "error: the cluster has an application named 'smollm': choose another --name\n"
        )
    with run_server(tiny_model, *flags, env=cluster.env) as server:
        assert all_finished(run_streams(server, make_bodies(2, 8)))
        server.process.terminate()
        assert server.process.wait(120) == 0
    assert list(cluster.applications()) == ["smollm"]
    assert all_finished(run_streams(service, make_bodies(2, 8)))
