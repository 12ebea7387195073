# One to eight Gaudi cards, by queue wait and KV use.
http_options:
  host: 127.0.0.1  # Serve's default is every interface: set an API key before you widen this
  port: 8000

applications:
  - name: llama
    route_prefix: /
    import_path: gaudi_serve.cluster:build_app
    args:
      model: meta-llama/Llama-3.1-8B-Instruct
      device: hpu
      max_model_len: 8192  # the model's own 131,072 would spread the buckets thin
      max_workers: 8
      scale_down_delay_s: 1800  # a warm-up takes minutes, so keep a warm worker through a lull
