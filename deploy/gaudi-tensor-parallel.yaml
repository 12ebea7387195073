# One large model across eight Gaudi cards of one node, in FP8.
http_options:
  host: 127.0.0.1  # Serve's default is every interface: set an API key before you widen this
  port: 8000

applications:
  - name: llama
    route_prefix: /
    import_path: gaudi_serve.cluster:build_app
    args:
      model: meta-llama/Llama-3.3-70B-Instruct
      device: hpu
      tensor_parallel_size: 8
      quantization: fp8  # halves what a step reads; leave it out for an FP8 checkpoint
      kv_cache_dtype: fp8  # twice as many tokens fit
      max_model_len: 32768  # the model's own 131,072 would spread the buckets thin
