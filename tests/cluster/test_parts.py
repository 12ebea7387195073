"""The parts of the cluster that need no Ray to run."""

import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gaudi_serve.actors.cores import slice_of
from gaudi_serve.cluster.api_keys import (
    KEY_VARIABLE,
    gather_keys,
    keys_in_environment,
    keys_in_file,
)
from gaudi_serve.cluster.autoscaling import policy
from gaudi_serve.cluster.listening import join, reserve
from gaudi_serve.errors import StartupError
from gaudi_serve.logs import _JsonFormatter


@pytest.mark.parametrize(
    "content",
    [b"one\ntwo", b"\xef\xbb\xbfone\r\ntwo\r\n", b"# ours\n\n  one \t\ntwo\n\n", b"one\rtwo\r"],
)
def test_a_key_file_as_people_save_it(tmp_path, content):
    (path := tmp_path / "keys").write_bytes(content)
    assert keys_in_file(path) == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"# none yet\n", "holds no key"),
        ("hidden".encode("utf-16"), "not UTF-8"),
        (b"hidden # for Ann", "has a space"),
        ("“hidden”".encode(), "not plain ASCII"),
    ],
)
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, content, message):
    if content:
        (tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartupError, match=message) as refusal:
        keys_in_file(tmp_path / "keys")
    assert "hidden" not in str(refusal.value).replace(str(tmp_path), "")


def test_keys_in_the_environment(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "one, two\n")
    assert keys_in_environment() == ["one", "two"]
    monkeypatch.setenv(KEY_VARIABLE, "")
    with pytest.raises(StartupError, match="holds no key"):
        keys_in_environment()


def test_the_variable_of_vllm_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert gather_keys(["ours"], None) == ["ours"]
    with pytest.raises(StartupError, match=f"rename it to {KEY_VARIABLE}"):
        gather_keys([], None)


def test_replicas_share_a_reserved_port_and_others_do_not():
    with reserve("127.0.0.1", 0) as endpoint:
        with pytest.raises(StartupError, match="in use"), reserve(*endpoint):
            pass
        with join(endpoint) as first, join(endpoint) as second:
            first.listen()
            second.listen()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 64), st.integers(2, 16), st.integers(1, 100))
def test_shares_of_cores(num_cores, num_members, quota):
    cores = list(range(num_cores))
    shares = [slice_of(cores, index, num_members, quota) for index in range(num_members)]
    used = set().union(*shares)
    assert all(shares)
    assert len(used) <= max(quota, num_members)
    if num_members <= num_cores:
        assert len(used) == sum(map(len, shares))
    if quota >= num_cores + num_members:
        assert used == set(cores)


@pytest.mark.parametrize(
    ("demand", "queue_wait_s", "wanted"),
    [(0, 0, 1), (0.8, 0, 1), (1.5, 0, 2), (1.9, 0, 3), (5, 9, 6), (0.3, 9, 3)],
)
def test_autoscaling_from_two_workers(demand, queue_wait_s, wanted):
    reports = {"demand": {"a": demand, "b": demand}, "queue_wait_s": {"a": queue_wait_s}}
    context = SimpleNamespace(aggregated_metrics=reports, current_num_replicas=2)
    assert policy(context)[0] == wanted


def test_autoscaling_holds_still_without_reports():
    assert policy(SimpleNamespace(aggregated_metrics=None, target_num_replicas=3))[0] == 3


def test_a_json_log_record_is_one_line():
    record = logging.makeLogRecord({"msg": 'a\n"b"', "request_id": "r"})
    (line,) = _JsonFormatter().format(record).splitlines()
    assert json.loads(line).items() >= {"message": 'a\n"b"', "request_id": "r"}.items()


def test_the_driver_and_the_scheduler_import_nothing_heavy():
    script = (
        "import sys, gaudi_serve.cli, gaudi_serve.cluster.launch;"
        "print(*{'torch', 'transformers', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
