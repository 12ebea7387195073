# prometheus --config.file deploy/monitoring/prometheus.yml --web.listen-address 127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gaudi-serve  # the alerts select this name
    static_configs:
      # One address for each served model, however many ingress replicas it has: any of them
      # reports all of its workers.
      - targets: ["127.0.0.1:8000"]
