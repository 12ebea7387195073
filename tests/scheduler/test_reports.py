"""Metrics, status, load and the exported trace."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gaudi_serve.config.scheduling import QueueSettings
from gaudi_serve.messages import FinishReason, Request, Sampling, StepResult
from gaudi_serve.scheduler import Scheduler
from gaudi_serve.scheduler.trace import parse_trace
from tests.support.toy_cluster import ToyCluster

MANUAL = Path(__file__).parents[2] / "docs" / "metrics.md"


def families(scheduler):
    return list(text_string_to_metric_families(scheduler.metrics().decode()))


def value(scheduler, name, **labels):
    (found,) = (
        sample.value
        for family in families(scheduler)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
    return found


def test_the_manual_lists_exactly_the_series_that_are_exported_from_the_start():
    exported = [
        (f.name + "_total" * (f.type == "counter"), f.type, f.documentation)
        for f in families(Scheduler())
        if f.samples
    ]
    listed = re.findall(r"^\| `([\w:]+)` \| (\w+) \| .*? \| (.*) \|$", MANUAL.read_text(), re.M)
    assert sorted(listed) == sorted(exported)


def test_a_model_name_stays_text():
    name = 'a"} 1\nb\\'
    samples = [s for family in families(Scheduler(model_name=name)) for s in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {name}


def test_series_follow_two_requests_through_their_lives():
    cluster = ToyCluster(max_num_seqs=1)
    scheduler = cluster.scheduler
    cluster.submit("a", [1] * 20, 3, sampling={"adapter": 1})
    cluster.submit("b", [1] * 18, 2, sampling={"adapter": 1})
    cluster.step(seconds=1)
    assert value(scheduler, "vllm:num_requests_running") == 1
    assert value(scheduler, "vllm:num_requests_waiting") == 1
    assert value(scheduler, "vllm:kv_cache_usage_perc") == 5 / 64
    assert value(scheduler, "vllm:cache_config_info", block_size="4", num_gpu_blocks="64") == 1
    assert value(scheduler, "vllm:lora_requests_info", running_lora_adapters="lawyer", max_lora="2")

    cluster.step(5, seconds=1)  # a: tokens at 2, 3 and 4 s; b: starts at 4, tokens at 5 and 6 s
    expected = {
        "kv_cache_usage_perc": 0,
        "prompt_tokens_total": 38,
        "generation_tokens_total": 5,
        "prefix_cache_queries_total": 38,
        "prefix_cache_hits_total": 16,
        "time_to_first_token_seconds_sum": 2 + 5,
        "inter_token_latency_seconds_count": 3,
        "request_time_per_output_token_seconds_sum": 1 + 1,
        "e2e_request_latency_seconds_sum": 4 + 6,
        "request_queue_time_seconds_sum": 0 + 4,
        "request_prefill_time_seconds_sum": 2 + 1,
        "request_decode_time_seconds_sum": 2 + 1,
        "request_generation_tokens_sum": 5,
        "iteration_tokens_total_sum": 20 + 2 + 2 + 1,
    }
    assert {name: value(scheduler, f"vllm:{name}") for name in expected} == expected
    assert value(scheduler, "vllm:request_success_total", finished_reason="length") == 2
    assert value(scheduler, "vllm:time_to_first_token_seconds_bucket", le="2.5") == 1
    assert value(scheduler, "vllm:time_to_first_token_seconds_bucket", le="5.0") == 2

    status = json.loads(json.dumps(scheduler.status()))
    assert status["tokens"] == {"prompt": 38, "cached": 16, "generated": 5}
    assert status["latency"]["inter_token_s"]["p50"] == 1
    assert status["workers"]["w0"].items() >= {"state": "ready", "running": 0}.items()


def test_padding_and_compiles_are_counted():
    cluster = ToyCluster(static_shapes=True)
    scheduler = cluster.scheduler
    assert value(scheduler, "gaudi_serve_bucket_steps_total", phase="prefill", bucket="16x0") == 0
    cluster.submit("a", [1] * 10, 0)
    cluster.send_plans()
    scheduler.commit("w0", StepResult(0, [], num_compiles=2, num_cpu_fallbacks=3))
    assert value(scheduler, "gaudi_serve_bucket_steps_total", phase="prefill", bucket="16x0") == 1
    assert value(scheduler, "gaudi_serve_padding_work_total", kind="token") == 6
    assert value(scheduler, "gaudi_serve_real_work_total", kind="attention") == 55
    assert scheduler.status()["padding"]["attention"] == pytest.approx(16 * 16 / 55 - 1)
    assert value(scheduler, "gaudi_serve_compiles_after_warmup_total") == 2
    assert value(scheduler, "gaudi_serve_cpu_fallbacks_total") == 3


def test_trouble_is_counted():
    cluster = ToyCluster(QueueSettings(max_num_queued_reqs=2, worker_wait_timeout_s=5))
    scheduler = cluster.scheduler
    for name in "abc":
        cluster.submit(name, [1], 30)
    cluster.step(2)
    scheduler.abort("b", FinishReason.STOP)
    cluster.now += 20
    assert value(scheduler, "gaudi_serve_seconds_since_progress") == pytest.approx(20)
    scheduler.tick()
    cluster.now += 6
    scheduler.tick()
    scheduler.count_dropped_messages()
    assert value(scheduler, "vllm:admission_rejections_total", reason="max_num_queued_reqs") == 1
    assert value(scheduler, "vllm:request_success_total", finished_reason="stop") == 1
    assert value(scheduler, "gaudi_serve_request_failures_total", fault="unavailable") == 1
    assert value(scheduler, "gaudi_serve_ready_workers") == 0
    for name in ("stalls", "failovers", "dropped_messages"):
        assert value(scheduler, f"gaudi_serve_{name}_total") == 1


def test_a_resumed_request_has_no_second_first_token():
    cluster = ToyCluster()
    cluster.scheduler.submit(Request("a", [1, 2, 3], 2, Sampling(4, seed=0)))
    cluster.run()
    assert value(cluster.scheduler, "vllm:time_to_first_token_seconds_count") == 0
    assert value(cluster.scheduler, "vllm:generation_tokens_total") == 3


def test_demand_is_the_number_of_workers_that_the_requests_would_fill():
    by_seats, by_blocks = ToyCluster(num_workers=2), ToyCluster(num_workers=2, num_blocks=20)
    for number in range(12):
        by_seats.submit(str(number), [number])
    for number in range(3):
        by_blocks.submit(str(number), [number] * 40)
    by_seats.now += 3
    assert by_seats.scheduler.load().demand == 3
    assert by_seats.scheduler.load().queue_wait_s == 3
    assert by_blocks.scheduler.load().demand == 1.5


def test_the_exported_trace_holds_lengths_in_order_of_arrival_and_nothing_else():
    cluster = ToyCluster()
    cluster.submit("secret-id", [7] * 5, 9, user="secret-user")
    cluster.now += 1
    cluster.submit("quick", [8] * 3, 2)
    cluster.run()
    text = cluster.scheduler.trace()
    assert parse_trace(text) == [(5, 9), (3, 2)]
    assert re.fullmatch(r"TIMESTAMP,ContextTokens,GeneratedTokens\n[-\d :.,\n]+", text)
