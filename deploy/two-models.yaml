# Two models side by side, at /small/v1 and /large/v1. Each has a scheduler of its own.
http_options:
  host: 127.0.0.1  # Serve's default is every interface: set an API key before you widen this
  port: 8000

applications:
  - name: small
    route_prefix: /small
    import_path: gaudi_serve.cluster:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cpu
  - name: large
    route_prefix: /large
    import_path: gaudi_serve.cluster:build_app
    args:
      model: HuggingFaceTB/SmolLM2-360M-Instruct
      device: cpu
