PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda

.PHONY: run test test-quick test-slow lint bench gpu-check

run: .venv/.installed
	$(BIN)/python pipelines/voc.py $(ARGS)

test-quick: .venv/.installed-dev
	$(BIN)/python -m pytest -m "not slow and not ray" $(ARGS)

# The tests on Ray have a process of their own, apart from those that kill and starve forked workers.
test: test-quick
	$(BIN)/python -m pytest -m "not slow and ray" $(ARGS)

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -m "slow and ray" $(ARGS)
	$(BIN)/python -m pytest -m "slow and not ray" $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-dev
	$(BIN)/python -m pip install --editable '.[bench]'
	$(BIN)/python benchmarks/everything.py $(ARGS)

# It installs nothing, so that it starts at once and without a network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu.py --device $(DEVICE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@ .venv/.installed
