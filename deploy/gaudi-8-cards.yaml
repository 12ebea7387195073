# A copy of the model on each of eight Gaudi cards, behind one queue.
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
      ingress_replicas: 4  # one process cannot write the tokens of eight cards
    deployments:
      - name: Worker
        num_replicas: 8  # scale here: a change under `args` restarts every replica
