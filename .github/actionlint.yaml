self-hosted-runner:
  labels: [gaudi]
