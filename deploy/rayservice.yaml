# Eight Gaudi cards under KubeRay. It needs Intel's device plugin, the image of deploy/Dockerfile
# in a registry of yours, and a secret:
#   kubectl create secret generic gaudi-serve --from-literal api-key=... --from-literal hf-token=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gaudi-serve
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0  # for the Kubernetes service; the API key guards it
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
          wait_for_cards: true  # KubeRay deploys this before the Gaudi pod has joined
          log_format: json
        deployments:
          - name: Worker
            num_replicas: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # without it, whoever reaches a pod's ports can run code there
    headGroupSpec:
      rayStartParams:
        resources: '"{\"HPU\": 0}"'
      template:
        spec:
          containers:
            - name: ray
              image: gaudi-serve:0.1.0
              env:
                - name: GAUDI_SERVE_API_KEY
                  valueFrom: {secretKeyRef: {name: gaudi-serve, key: api-key}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: gaudi-serve, key: hf-token}}
              resources:
                limits: {cpu: 12, memory: 24Gi}  # the scheduler and the ingresses run here
    workerGroupSpecs:
      - groupName: gaudi
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams:
          resources: '"{\"HPU\": 8}"'
        template:
          spec:
            terminationGracePeriodSeconds: 60  # longer than drain_timeout_s
            containers:
              - name: ray
                image: gaudi-serve:0.1.0
                env:
                  - name: HF_TOKEN
                    valueFrom: {secretKeyRef: {name: gaudi-serve, key: hf-token}}
                  - {name: XDG_CACHE_HOME, value: /cache}  # compiled recipes, and weights
                volumeMounts:
                  - {name: cache, mountPath: /cache}
                securityContext:
                  capabilities: {add: [SYS_NICE]}  # as Intel's examples have it
                resources:
                  limits: {habana.ai/gaudi: 8, cpu: 64, memory: 400Gi, hugepages-2Mi: 42000Mi}
                # This asks Ray and not the model, so no warm-up is too long for it, and it allows
                # for eight compilers taking every core. KubeRay adds the readiness probe.
                livenessProbe:
                  httpGet: {path: /api/healthz, port: 52365}
                  initialDelaySeconds: 60
                  periodSeconds: 10
                  timeoutSeconds: 10
                  failureThreshold: 60
            volumes:
              - name: cache  # a local disk that outlives the pod, so a restart compiles nothing
                hostPath: {path: /var/cache/gaudi-serve, type: DirectoryOrCreate}
