# Needs no secret and no accelerator, so it runs the same in a fork.
name: Checks

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      image: python:3.14-bookworm
      # The tests make network namespaces, trace system calls, and wait for orphans to be reaped.
      options: --privileged --init --shm-size 2g
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu  # torch without gigabytes of CUDA
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3  # which .ci/run needs for actionlint
        with:
          init-shell: none
      - run: bash .ci/run
