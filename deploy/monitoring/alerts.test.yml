# promtool test rules deploy/monitoring/alerts.test.yml
# A check with no `exp_alerts` expects silence.
rule_files:
  - alerts.yml

tests:
  - name: one missed scrape passes, an outage does not
    interval: 1m
    input_series:
      - series: up{job="gaudi-serve"}
        values: 1 0 1 1 0 0 0 1
    alert_rule_test:
      - {alertname: GaudiServeDown, eval_time: 1m}
      - {alertname: GaudiServeDown, eval_time: 5m}
      - alertname: GaudiServeDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: critical}
            exp_annotations:
              summary: The server, or its scheduler, does not answer.
      - {alertname: GaudiServeDown, eval_time: 7m}

  - name: a quick replacement passes, a slow one does not
    interval: 1m
    input_series:
      - series: gaudi_serve_ready_workers{job="gaudi-serve"}
        values: 1 0 1 1 0 0 0 1
    alert_rule_test:
      - {alertname: GaudiServeNoReadyWorker, eval_time: 1m}
      - {alertname: GaudiServeNoReadyWorker, eval_time: 5m}
      - alertname: GaudiServeNoReadyWorker
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: critical}
            exp_annotations:
              summary: No worker is ready.
      - {alertname: GaudiServeNoReadyWorker, eval_time: 7m}

  - name: idleness and work pass, requests without steps do not
    interval: 1m
    input_series:
      - series: vllm:num_requests_running{job="gaudi-serve"}
        values: 0x9 3x20
      - series: vllm:num_requests_waiting{job="gaudi-serve"}
        values: 0x30
      - series: gaudi_serve_ready_workers{job="gaudi-serve"}
        values: 1x30
      - series: gaudi_serve_steps_total{job="gaudi-serve"}
        values: 0x9 100+100x4 500x15
    alert_rule_test:
      - {alertname: GaudiServeEngineStalled, eval_time: 9m}
      - {alertname: GaudiServeEngineStalled, eval_time: 14m}
      - alertname: GaudiServeEngineStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: critical}
            exp_annotations:
              summary: There are requests and workers, but no step finishes.

  - name: a queue with no worker is not a stall
    interval: 1m
    input_series:
      - series: vllm:num_requests_running{job="gaudi-serve"}
        values: 0x10
      - series: vllm:num_requests_waiting{job="gaudi-serve"}
        values: 3x10
      - series: gaudi_serve_ready_workers{job="gaudi-serve"}
        values: 0x10
      - series: gaudi_serve_steps_total{job="gaudi-serve"}
        values: 0x10
    alert_rule_test:
      - {alertname: GaudiServeEngineStalled, eval_time: 10m}

  - name: the first stall counts, for a quarter of an hour
    interval: 1m
    input_series:
      - series: gaudi_serve_stalls_total{job="gaudi-serve"}
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: GaudiServeWorkerStalled, eval_time: 4m}
      - alertname: GaudiServeWorkerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning}
            exp_annotations:
              summary: A worker hung in a step, and was given up.
      - {alertname: GaudiServeWorkerStalled, eval_time: 21m}

  - name: a failover counts, a new scheduler's zero does not
    interval: 1m
    input_series:
      - series: gaudi_serve_failovers_total{job="gaudi-serve"}
        values: 7x4 0x4 2x20
    alert_rule_test:
      - {alertname: GaudiServeFailovers, eval_time: 9m}
      - alertname: GaudiServeFailovers
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning}
            exp_annotations:
              summary: A worker was lost, and its requests were replayed.
      - {alertname: GaudiServeFailovers, eval_time: 26m}

  - name: a failure names its kind
    interval: 1m
    input_series:
      - series: gaudi_serve_request_failures_total{job="gaudi-serve", fault="internal"}
        values: 0x4 1x20
      - series: gaudi_serve_request_failures_total{job="gaudi-serve", fault="unavailable"}
        values: 0x25
    alert_rule_test:
      - {alertname: GaudiServeRequestsFailing, eval_time: 4m}
      - alertname: GaudiServeRequestsFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning, fault: internal}
            exp_annotations:
              summary: "Accepted requests ended in an error: internal."
      - {alertname: GaudiServeRequestsFailing, eval_time: 21m}

  - name: one compile is enough
    interval: 1m
    input_series:
      - series: gaudi_serve_compiles_after_warmup_total{job="gaudi-serve"}
        values: 0x4 1x20
    alert_rule_test:
      - {alertname: GaudiServeCompileAfterWarmup, eval_time: 4m}
      - alertname: GaudiServeCompileAfterWarmup
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning}
            exp_annotations:
              summary: A graph was compiled while requests waited.
      - {alertname: GaudiServeCompileAfterWarmup, eval_time: 21m}

  - name: a burst passes, a standing queue does not
    interval: 1m
    input_series:
      - series: gaudi_serve_queue_wait_seconds{job="gaudi-serve"}
        values: 0 40 40 2 30x5 0
    alert_rule_test:
      - {alertname: GaudiServeQueueWait, eval_time: 2m}
      - {alertname: GaudiServeQueueWait, eval_time: 8m}
      - alertname: GaudiServeQueueWait
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning}
            exp_annotations:
              summary: The oldest request in the queue has waited 30s.
      - {alertname: GaudiServeQueueWait, eval_time: 10m}

  - name: a full cache passes until it preempts
    interval: 1m
    input_series:
      - series: vllm:kv_cache_usage_perc{job="gaudi-serve"}
        values: 0.95x40
      - series: vllm:num_preemptions_total{job="gaudi-serve"}
        values: 0x19 1+1x20
    alert_rule_test:
      - {alertname: GaudiServeKVCachePressure, eval_time: 19m}
      - {alertname: GaudiServeKVCachePressure, eval_time: 25m}
      - alertname: GaudiServeKVCachePressure
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning}
            exp_annotations:
              summary: The KV cache is 95% full, and requests are preempted.

  - name: preemptions in a half-empty cache pass
    interval: 1m
    input_series:
      - series: vllm:kv_cache_usage_perc{job="gaudi-serve"}
        values: 0.5x20
      - series: vllm:num_preemptions_total{job="gaudi-serve"}
        values: 0+1x20
    alert_rule_test:
      - {alertname: GaudiServeKVCachePressure, eval_time: 20m}

  - name: one burst of rejections passes, steady ones do not
    interval: 1m
    input_series:
      - series: vllm:admission_rejections_total{job="gaudi-serve", reason="max_num_queued_reqs"}
        values: 0 50x8 60+10x10
    alert_rule_test:
      - {alertname: GaudiServeRejections, eval_time: 2m}
      - {alertname: GaudiServeRejections, eval_time: 7m}
      - alertname: GaudiServeRejections
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: gaudi-serve, severity: warning, reason: max_num_queued_reqs}
            exp_annotations:
              summary: Requests get HTTP 429, since the queue is at max_num_queued_reqs.
