"""The cluster's Prometheus series. Those that start with `vllm:` have vLLM's meaning."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gaudi_serve.scheduler import reports
from gaudi_serve.scheduler.job import Job
from gaudi_serve.scheduler.roster import Roster
from gaudi_serve.scheduler.tally import UNPADDED, Histogram, Tally


class Exporter(Collector):
    """Reads the scheduler's own books at each scrape."""

    def __init__(
        self,
        roster: Roster,
        tally: Tally,
        clock: Callable[[], float],
        model_name: str,
        adapter_names: Sequence[str],
    ) -> None:
        self._roster = roster
        self._tally = tally
        self._clock = clock
        self._model_name = model_name
        self._adapter_names = adapter_names

    def exposition(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for family in (
            *_load_series(self._roster, self._clock()),
            _cache_config(self._roster),
            self._adapters(),
            *_request_series(self._tally),
            *_histograms(self._tally),
            *_reliability_series(self._tally),
            *_shape_series(self._tally),
        ):
            for sample in family.samples:
                sample.labels["model_name"] = self._model_name
            yield family

    def _adapters(self) -> Metric:
        def names(jobs: Iterable[Job]) -> str:
            used = {job.request.sampling.adapter for job in jobs}
            return ",".join(name for i, name in enumerate(self._adapter_names) if i in used)

        labels = {
            "max_lora": len(self._adapter_names),
            "running_lora_adapters": names(self._roster.seats),
            "waiting_lora_adapters": names(self._roster.queue.waiting_since),
        }
        text = "The adapters in use. Its value is the Unix time."
        return _info("vllm:lora_requests_info", text, labels, time.time())


def _load_series(roster: Roster, now: float) -> Iterator[Metric]:
    load, gauge = reports.load(roster, now), GaugeMetricFamily
    busy = [worker for worker in roster.workers.values() if worker.flights]
    yield gauge("vllm:num_requests_running", "Requests on a worker.", load.num_running)
    yield gauge("vllm:num_requests_waiting", "Requests in the queue.", load.num_waiting)
    yield gauge(
        "vllm:kv_cache_usage_perc",
        "The part of all KV blocks that running requests hold, from 0 to 1.",
        load.kv_cache_usage,
    )
    yield gauge("gaudi_serve_ready_workers", "Workers that take new requests.", load.num_workers)
    yield gauge(
        "gaudi_serve_worker_demand",
        "How many workers the running and waiting requests would fill.",
        load.demand,
    )
    yield gauge("gaudi_serve_queued_tokens", "Tokens in the queue.", roster.queue.num_tokens)
    yield gauge(
        "gaudi_serve_queue_wait_seconds",
        "How long the oldest request in the queue has waited.",
        load.queue_wait_s,
    )
    yield gauge(
        "gaudi_serve_seconds_since_progress",
        "The longest time that a busy worker has spent on its current step.",
        max((now - worker.stall_watch.progress_at for worker in busy), default=0),
    )


def _cache_config(roster: Roster) -> Metric:
    specs = [worker.spec for worker in roster.workers.values()]
    labels = {
        "block_size": specs[0].block_size if specs else 0,
        "num_gpu_blocks": sum(spec.num_blocks for spec in specs),
        "enable_prefix_caching": True,
    }
    return _info("vllm:cache_config_info", "The KV cache of all workers together.", labels, 1)


def _request_series(tally: Tally) -> Iterator[Metric]:
    for name, text, total in (
        ("prompt_tokens", "Prompt tokens read, cached ones included.", tally.num_prompt_tokens),
        ("generation_tokens", "Tokens generated.", tally.num_generated_tokens),
        ("prefix_cache_queries", "Prompt tokens looked up in the cache.", tally.num_prefix_queries),
        ("prefix_cache_hits", "Prompt tokens found in the cache.", tally.num_prefix_hits),
        ("num_preemptions", "Times a request had to give up its blocks.", tally.num_preemptions),
        ("spec_decode_num_draft_tokens", "Tokens guessed.", tally.num_guessed_tokens),
        ("spec_decode_num_accepted_tokens", "Tokens guessed right.", tally.num_right_guesses),
    ):
        yield CounterMetricFamily(f"vllm:{name}", text, total)
    yield _counters(
        "vllm:request_success", "Requests that ended.", "finished_reason", tally.endings
    )
    yield _counters(
        "vllm:admission_rejections", "Requests refused with HTTP 429.", "reason", tally.rejections
    )


def _histograms(tally: Tally) -> Iterator[Metric]:
    for name, text, histogram in (
        ("time_to_first_token_seconds", "From arrival to the first token.", tally.first_token_s),
        ("inter_token_latency_seconds", "From one token to the next.", tally.next_token_s),
        (
            "request_time_per_output_token_seconds",
            "A request's mean time between tokens.",
            tally.mean_next_token_s,
        ),
        ("e2e_request_latency_seconds", "From arrival to the end.", tally.request_s),
        ("request_queue_time_seconds", "From arrival to the first plan.", tally.queue_s),
        ("request_prefill_time_seconds", "From that plan to the first token.", tally.prefill_s),
        ("request_decode_time_seconds", "From the first token to the last.", tally.decode_s),
        ("request_prompt_tokens", "Tokens in a request's prompt.", tally.prompt_tokens),
        ("request_generation_tokens", "Tokens that a request generated.", tally.generated_tokens),
        (
            "request_max_num_generation_tokens",
            "The same, since each of several choices counts as a request.",
            tally.generated_tokens,
        ),
        ("iteration_tokens_total", "Tokens computed in one step.", tally.step_tokens),
    ):
        yield _histogram(f"vllm:{name}", text, histogram)


def _reliability_series(tally: Tally) -> Iterator[Metric]:
    for name, text, total in (
        ("steps", "Steps that workers finished.", tally.num_steps),
        ("stalls", "Workers given up because a step did not finish.", tally.num_stalls),
        ("failovers", "Requests replayed after their worker was lost.", tally.num_failovers),
        ("dropped_messages", "Invalid messages on internal sockets.", tally.num_dropped_messages),
        ("compiles_after_warmup", "Graphs compiled in a step. Any is a bug.", tally.num_compiles),
        ("cpu_fallbacks", "Operations that a card left to the host.", tally.num_cpu_fallbacks),
    ):
        yield CounterMetricFamily(f"gaudi_serve_{name}", text, total)
    yield _counters(
        "gaudi_serve_request_failures", "Requests that ended in an error.", "fault", tally.failures
    )


def _shape_series(tally: Tally) -> Iterator[Metric]:
    yield _counters(
        "gaudi_serve_real_work",
        "Token rows, decode block references or prefill query-key pairs that requests needed.",
        "kind",
        {kind: padding.real for kind, padding in tally.padding.items()},
    )
    yield _counters(
        "gaudi_serve_padding_work",
        "What buckets added to that work.",
        "kind",
        {kind: padding.paid - padding.real for kind, padding in tally.padding.items()},
    )
    steps = CounterMetricFamily(
        "gaudi_serve_bucket_steps",
        "Steps that used a bucket, named by its tokens and blocks, as in 256x8.",
        labels=["phase", "bucket"],
    )
    for phase, totals in (("prefill", tally.prefills), ("decode", tally.decodes)):
        for bucket, total in totals.items():
            name = UNPADDED if bucket == UNPADDED else f"{bucket[0]}x{bucket[1]}"
            steps.add_metric([phase, name], total)
    yield steps


def _counters(name: str, text: str, label: str, totals: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(name, text, labels=[label])
    for value, total in totals.items():
        family.add_metric([str(value)], total)
    return family


def _info(name: str, text: str, labels: Mapping[str, object], value: float) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric([str(label) for label in labels.values()], value)
    return family


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(name, text, buckets, histogram.sum)
