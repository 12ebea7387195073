# Each alert keeps its series' labels, and so names the instance and the model.
groups:
  - name: gaudi-serve
    rules:
      - alert: GaudiServeDown
        expr: up{job="gaudi-serve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server, or its scheduler, does not answer.

      - alert: GaudiServeNoReadyWorker
        expr: gaudi_serve_ready_workers{job="gaudi-serve"} == 0
        for: 2m  # worker_wait_timeout_s, after which waiting requests fail
        labels: {severity: critical}
        annotations:
          summary: No worker is ready.

      - alert: GaudiServeEngineStalled
        expr: |
          vllm:num_requests_running{job="gaudi-serve"} + vllm:num_requests_waiting > 0
          and gaudi_serve_ready_workers > 0
          and rate(gaudi_serve_steps_total[2m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: There are requests and workers, but no step finishes.

      - alert: GaudiServeWorkerStalled
        expr: increase(gaudi_serve_stalls_total{job="gaudi-serve"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker hung in a step, and was given up.

      - alert: GaudiServeFailovers
        expr: increase(gaudi_serve_failovers_total{job="gaudi-serve"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker was lost, and its requests were replayed.

      - alert: GaudiServeRequestsFailing
        expr: increase(gaudi_serve_request_failures_total{job="gaudi-serve"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Accepted requests ended in an error: {{ $labels.fault }}."

      - alert: GaudiServeCompileAfterWarmup
        expr: increase(gaudi_serve_compiles_after_warmup_total{job="gaudi-serve"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A graph was compiled while requests waited.

      - alert: GaudiServeQueueWait
        expr: gaudi_serve_queue_wait_seconds{job="gaudi-serve"} > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The oldest request in the queue has waited {{ $value | humanizeDuration }}.

      - alert: GaudiServeKVCachePressure
        # A full cache is merely well used, until requests lose their blocks.
        expr: |
          avg_over_time(vllm:kv_cache_usage_perc{job="gaudi-serve"}[5m]) > 0.9
          and rate(vllm:num_preemptions_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache is {{ $value | humanizePercentage }} full, and requests are preempted.

      - alert: GaudiServeRejections
        expr: rate(vllm:admission_rejections_total{job="gaudi-serve"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests get HTTP 429, since the queue is at {{ $labels.reason }}.
