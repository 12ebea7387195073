# The Makefile defines the checks, for these hooks and for .ci/run alike. None rewrites a file.
default_install_hook_types: [pre-commit, pre-push]

repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        stages: [pre-commit, pre-push]
        language: system
        always_run: true
        pass_filenames: false
      - id: test
        name: make test
        entry: make test
        stages: [pre-push]
        language: system
        always_run: true
        pass_filenames: false
