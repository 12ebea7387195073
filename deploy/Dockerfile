# From the repository's root:  docker build -f deploy/Dockerfile -t gaudi-serve:0.1.0 .
ARG BASE=vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-upstream-installer-2.11.0:latest
FROM ${BASE}

# KubeRay's readiness probe runs wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE* /src/
COPY gaudi_serve /src/gaudi_serve

# Gaudi's bridge works only with the image's torch, so pip must fail rather than replace it.
RUN python3 -c "from importlib.metadata import version; print('torch==' + version('torch'))" >/src/torch.txt \
    && python3 -m pip install --no-cache-dir --constraint /src/torch.txt /src \
    && rm -r /src

# Serve ends a frozen replica without waiting for it to drain, and replicas run at normal priority.
ENV RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 RAY_worker_niceness=0 RAY_USAGE_STATS_ENABLED=0

EXPOSE 8000
CMD ["gaudi-serve", "--help"]
