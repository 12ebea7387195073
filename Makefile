MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

# Gaudi's bridge is on no public index and works only with the torch that came with it. Where
# it is installed, the environment takes both from the system, and its Python too.
GAUDI_TORCH := $(shell $(or $(PYTHON),python3) -c "from importlib.metadata import version; \
	version('habana-torch-plugin'); print(version('torch'))" 2>/dev/null)
TORCH := $(if $(GAUDI_TORCH),torch==$(GAUDI_TORCH),--constraint constraints.txt)
PYTHON ?= $(if $(GAUDI_TORCH),python3,python$(file <.python-version))

.PHONY: serve check lint test test-card

serve: .venv/installed
	@exec $(BIN)/gaudi-serve serve $(MODEL) $(ARGS)

check: lint test

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -rfEs $(ARGS)

test-card: .venv/installed-dev
	$(BIN)/pytest tests/on_card/checks.py --verbose -rfEs $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(if $(GAUDI_TORCH),--system-site-packages) .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@ .venv/installed
