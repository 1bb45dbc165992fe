# `make demo` and `make test` need only python3 and make: each sets up .venv first.

# The engine's build: cpu, cu117 or cu112. Later commands keep the last choice.
MXNET ?= $(or $(patsubst .venv/.ready-%,%,$(wildcard .venv/.ready-*)),cpu)
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready-$(MXNET)
EXAMPLES := examples/distributed_training

.PHONY: demo setup test lint docs lab nightly nightly-full bench

demo: $(READY)
	@if $(BIN)/gluondist data cifar10; then data=cifar10; else data=digits; \
	  echo; echo "CIFAR-10 cannot be had, so this demo trains on the built-in digits."; echo; fi; \
	set -x; $(BIN)/python tools/launch.py -n 2 $(EXAMPLES)/cifar10_dist.py \
	  --data $$data --train-dir runs/demo-$$data --start-new-model

setup: $(READY)

$(READY): pyproject.toml uv.lock
	@$(PYTHON) tools/setup_env.py $(MXNET)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

test: lint
	$(BIN)/pytest

docs: $(READY)
	$(BIN)/python tools/build_docs.py

nightly: $(READY)
	$(BIN)/pytest tests/nightly
