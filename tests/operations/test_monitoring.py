import json
import math
import re
import shutil
import subprocess
import time
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from gaudi_serve.scheduler import Scheduler
from tests.support.programs import require
from tests.support.server import ROOT, run_process, wait_for
from tests.support.streams import KINDS, all_finished, make_bodies, run_streams

FOLDER = ROOT / "deploy" / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERTS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
# One cluster under two addresses, as when each of its nodes is scraped.
TARGETS = ["127.0.0.1:8000", "localhost:8000"]


def promtool(*arguments, stdin=None):
    command = [require("promtool"), *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


def generate(server, num_requests):
    bodies = make_bodies(num_requests, max_tokens=10, kinds=KINDS[:1])
    assert all_finished(run_streams(server, bodies))


def samples(exposition):
    return [s for family in text_string_to_metric_families(exposition) for s in family.samples]


@pytest.fixture
def prometheus(server, tmp_path):
    """Calls the API of a Prometheus that has our config, but scrapes more often."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"].append({"targets": TARGETS[1:]})
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(FOLDER / "alerts.yml", tmp_path)
    command = [require("prometheus"), f"--config.file={tmp_path}/prometheus.yml"]
    command += [f"--storage.tsdb.path={tmp_path}/data", "--web.listen-address=127.0.0.1:9090"]
    api = httpx.Client(base_url="http://127.0.0.1:9090/api/v1", timeout=60, trust_env=False)

    def call(path, **parameters):
        return api.get(path, params=parameters).raise_for_status().json()["data"]

    def has_scraped():
        with suppress(httpx.HTTPError):
            return len(values(call, "last_over_time(gaudi_serve_steps_total[1h])")) == len(TARGETS)

    with run_process(command), api:
        wait_for(has_scraped)
        yield call


def values(prometheus, query, **parameters):
    result = prometheus("query", query=query, **parameters)["result"]
    return [float(series["value"][1]) for series in result]


def test_promtool_accepts_the_config_and_the_alerts_pass_their_tests():
    for *command, name in (
        ("check", "config", "prometheus.yml"),
        ("test", "rules", "alerts.test.yml"),
    ):
        done = promtool(*command, FOLDER / name)
        assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_is_seen_to_fire_and_is_in_the_manual():
    cases = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    names = {alert["alert"] for alert in ALERTS}
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == names
    assert set(re.findall(r"GaudiServe\w+", (ROOT / "docs/monitoring.md").read_text())) == names


def test_every_series_in_use_is_exported_before_any_worker_or_request():
    expressions = " ".join([*QUERIES, *(alert["expr"] for alert in ALERTS)])
    used = set(re.findall(r"(?:vllm:|gaudi_serve_)\w+", expressions))
    assert used
    assert used <= {sample.name for sample in samples(Scheduler().metrics().decode())}


def test_promtool_objects_only_to_the_names_that_vllm_chose(server):
    generate(server, 2)
    done = promtool("check", "metrics", stdin=server.http.get("/metrics").text)
    expected = (
        r"""vllm:\w+ metric names should not contain ':'|vllm:iteration_tokens_total .*"_total".*"""
    )
    complaints = done.stderr.strip().splitlines()
    assert complaints
    assert [line for line in complaints if not re.fullmatch(expected, line)] == []


def test_either_ingress_reports_the_whole_cluster_once(server):
    name = "vllm:generation_tokens_total"
    ingresses = [psutil.Process(ingress["pid"]) for ingress in server.status()["ingresses"]]
    expected = server.metrics()[name] + 16 * 10
    generate(server, 16)
    totals = {}

    def scrape_on_a_new_connection():
        with closing(HTTPConnection("127.0.0.1", 8000)) as connection:
            connection.request("GET", "/metrics")
            exposition = connection.getresponse().read().decode()
            for ingress in ingresses:
                if connection.sock.getsockname() in [c.raddr for c in ingress.net_connections()]:
                    totals[ingress] = [s.value for s in samples(exposition) if s.name == name]
        return len(totals) == 2

    wait_for(scrape_on_a_new_connection)
    assert list(totals.values()) == [[expected], [expected]]


def test_prometheus_gives_every_panel_data_and_raises_no_alert(server, prometheus):
    [instances, models] = [v["query"] for v in DASHBOARD["templating"]["list"][1:]]

    def fill(query):
        query = query.replace('"$model"', json.dumps(server.model, ensure_ascii=False))
        return query.replace("$instance", TARGETS[0]).replace("$__rate_interval", "10m")

    def choices(variable):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", fill(variable)).groups()
        return prometheus(f"label/{label}/values", **{"match[]": selector})

    generate(server, 16)
    loaded_at = time.time()
    # Ask at the time of a good scrape: on a busy machine, the next one may time out.
    scrape = fill(f'timestamp(gaudi_serve_steps_total{{instance="$instance"}}) > {loaded_at}')
    [scraped_at] = wait_for(lambda: values(prometheus, scrape))

    assert (choices(instances), choices(models)) == (TARGETS, [server.model])
    for query in QUERIES:
        found = values(prometheus, fill(query), time=scraped_at)
        assert found and all(map(math.isfinite, found)), (query, found)  # noqa: PT018
    [ready_workers] = [p for p in DASHBOARD["panels"] if p["title"] == "Ready workers"]
    assert values(prometheus, fill(ready_workers["targets"][0]["expr"]), time=scraped_at) == [1]
    [group] = prometheus("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}
    assert {r["name"] for r in group["rules"] if r["state"] != "inactive"} <= {"GaudiServeDown"}
