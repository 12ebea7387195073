# Started by hand only: on a pull request, it would run a stranger's code on your machine.
name: Gaudi

on:
  workflow_dispatch:

permissions:
  contents: read

concurrency: gaudi  # a card serves one process at a time

jobs:
  card:
    runs-on: [self-hosted, gaudi]
    timeout-minutes: 180
    container:
      image: vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-upstream-installer-2.11.0:latest
      options: --runtime habana --cap-add SYS_NICE --ipc host --init
      env:
        HABANA_VISIBLE_DEVICES: all
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: apt-get update && apt-get install -y --no-install-recommends make python3-venv
      - run: make test-card
