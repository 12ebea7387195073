# A small model on CPUs:  serve deploy deploy/cpu.yaml
http_options:
  host: 127.0.0.1  # Serve's default is every interface: set an API key before you widen this
  port: 8000

applications:
  - name: smollm
    route_prefix: /
    import_path: gaudi_serve.cluster:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
    deployments:
      - name: Worker
        num_replicas: 1  # scale here: a change under `args` restarts every replica
